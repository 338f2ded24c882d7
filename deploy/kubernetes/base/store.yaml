apiVersion: apps/v1
kind: StatefulSet
metadata:
  name: gruserve-store
spec:
  serviceName: gruserve-store
  replicas: 1
  selector:
    matchLabels:
      app.kubernetes.io/name: gruserve-store
  template:
    metadata:
      labels:
        app.kubernetes.io/name: gruserve-store
    spec:
      terminationGracePeriodSeconds: 60
      automountServiceAccountToken: false
      securityContext:
        runAsNonRoot: true
        runAsUser: 999
        runAsGroup: 999
        fsGroup: 999
        seccompProfile:
          type: RuntimeDefault
      containers:
        - name: valkey
          image: valkey/valkey:9.1-alpine
          workingDir: /data
          command:
            - valkey-server
            - --appendonly
            - "yes"
            - --appendfsync
            - always
            # Half of the limit below, since rewriting its file can take as much again.
            - --maxmemory
            - 1gb
            - --maxmemory-policy
            - noeviction
            - --save
            - ""
            - --protected-mode
            - "no"
          ports:
            - name: redis
              containerPort: 6379
          resources:
            requests:
              cpu: 500m
              memory: 2Gi
            limits:
              memory: 2Gi
          readinessProbe:
            exec:
              command: [sh, -c, valkey-cli ping | grep -q PONG]
            periodSeconds: 2
            timeoutSeconds: 3
          livenessProbe:
            tcpSocket:
              port: redis
            periodSeconds: 10
            failureThreshold: 6
          securityContext:
            readOnlyRootFilesystem: true
            allowPrivilegeEscalation: false
            capabilities:
              drop: [ALL]
          volumeMounts:
            - name: sessions
              mountPath: /data
  volumeClaimTemplates:
    - metadata:
        name: sessions
      spec:
        accessModes: [ReadWriteOnce]
        resources:
          requests:
            storage: 10Gi
---
apiVersion: v1
kind: Service
metadata:
  name: gruserve-store
spec:
  clusterIP: None
  # Or the name would have no address while the store restarts, and resolvers remember that for longer than clients retry.
  publishNotReadyAddresses: true
  selector:
    app.kubernetes.io/name: gruserve-store
  ports:
    - name: redis
      port: 6379
      targetPort: redis
---
# The store has no password, so only the servers may reach it.
apiVersion: networking.k8s.io/v1
kind: NetworkPolicy
metadata:
  name: gruserve-store
spec:
  podSelector:
    matchLabels:
      app.kubernetes.io/name: gruserve-store
  policyTypes: [Ingress]
  ingress:
    - from:
        - podSelector:
            matchLabels:
              app.kubernetes.io/name: gruserve
      ports:
        - port: 6379
