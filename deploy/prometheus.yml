global:
  scrape_interval: 15s

rule_files: [alerts.yml]

scrape_configs:
  - job_name: gruserve
    # Each replica counts for itself, so each is scraped, not the proxy.
    dns_sd_configs:
      - names: [gruserve]
        type: A
        port: 8000
        refresh_interval: 15s
    authorization:
      credentials_file: /tmp/gruserve-key
