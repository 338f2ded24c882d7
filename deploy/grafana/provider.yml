apiVersion: 1
providers:
  - {name: gruserve, type: file, options: {path: /dashboards}}
