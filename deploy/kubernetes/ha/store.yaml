apiVersion: apps/v1
kind: StatefulSet
metadata:
  name: gruserve-store
spec:
  replicas: 3
  # After a loss of all three, the primary may be any of them.
  podManagementPolicy: Parallel
  template:
    spec:
      affinity:
        podAntiAffinity:
          requiredDuringSchedulingIgnoredDuringExecution:
            - topologyKey: kubernetes.io/hostname
              labelSelector:
                matchLabels:
                  app.kubernetes.io/name: gruserve-store
      containers:
        - name: valkey
          env:
            - {name: POD, valueFrom: {fieldRef: {fieldPath: metadata.name}}}
            - {name: SELF, value: $(POD).gruserve-store}
          envFrom:
            - configMapRef: {name: gruserve-store-group}
          volumeMounts:
            - {name: script, mountPath: /script}
        - name: sentinel
          image: valkey/valkey:9.1-alpine
          command: [sh, /script/start.sh, sentinel]
          env:
            - {name: POD, valueFrom: {fieldRef: {fieldPath: metadata.name}}}
            - {name: SELF, value: $(POD).gruserve-store}
          envFrom:
            - configMapRef: {name: gruserve-store-group}
          ports:
            - {name: sentinel, containerPort: 26379}
          resources:
            requests: {cpu: 50m, memory: 64Mi}
            limits: {memory: 64Mi}
          securityContext:
            readOnlyRootFilesystem: true
            allowPrivilegeEscalation: false
            capabilities:
              drop: [ALL]
          volumeMounts:
            - {name: sessions, mountPath: /data}
            - {name: script, mountPath: /script}
      volumes:
        - name: script
          configMap: {name: gruserve-store-script}
