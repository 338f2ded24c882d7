apiVersion: apps/v1
kind: Deployment
metadata:
  name: gruserve
spec:
  # The autoscaler owns the number of replicas.
  strategy:
    rollingUpdate:
      maxUnavailable: 0
      maxSurge: 1
  selector:
    matchLabels:
      app.kubernetes.io/name: gruserve
  template:
    metadata:
      labels:
        app.kubernetes.io/name: gruserve
    spec:
      # The pause before SIGTERM, then --shutdown-timeout, and some to spare.
      terminationGracePeriodSeconds: 40
      # They would set variables that start with GRUSERVE_.
      enableServiceLinks: false
      automountServiceAccountToken: false
      securityContext:
        runAsNonRoot: true
        runAsUser: 10001
        runAsGroup: 10001
        fsGroup: 10001
        fsGroupChangePolicy: OnRootMismatch
        seccompProfile:
          type: RuntimeDefault
      topologySpreadConstraints:
        - maxSkew: 1
          topologyKey: kubernetes.io/hostname
          whenUnsatisfiable: ScheduleAnyway
          labelSelector:
            matchLabels:
              app.kubernetes.io/name: gruserve
      containers:
        - name: gruserve
          image: gruserve:cpu
          ports:
            - name: http
              containerPort: 8000
            - name: grpc
              containerPort: 8001
          envFrom:
            - configMapRef:
                name: gruserve-settings
            - secretRef:
                name: gruserve-secrets
                optional: true
          resources:
            requests:
              cpu: "1"
              memory: 512Mi
            limits:
              cpu: "2"
              memory: 4Gi
          # The server listens once its models are converted and loaded.
          startupProbe:
            httpGet:
              path: /health/ready
              port: http
            periodSeconds: 2
            failureThreshold: 900
          readinessProbe:
            httpGet:
              path: /health/ready
              port: http
            periodSeconds: 5
            timeoutSeconds: 3
          livenessProbe:
            httpGet:
              path: /health/live
              port: http
            periodSeconds: 10
            timeoutSeconds: 5
            failureThreshold: 6
          lifecycle:
            # It stops listening at SIGTERM, so the Service must have stopped sending to it by then.
            preStop:
              exec:
                command: [sleep, "10"]
          securityContext:
            readOnlyRootFilesystem: true
            allowPrivilegeEscalation: false
            capabilities:
              drop: [ALL]
          volumeMounts:
            - name: models
              mountPath: /models
              readOnly: true
            - name: bundles
              mountPath: /bundles
            - name: tmp
              mountPath: /tmp
      volumes:
        - name: models
          persistentVolumeClaim:
            claimName: gruserve-models
            readOnly: true
        - name: bundles
          persistentVolumeClaim:
            claimName: gruserve-bundles
        - name: tmp
          emptyDir: {}
---
apiVersion: v1
kind: Service
metadata:
  name: gruserve
spec:
  selector:
    app.kubernetes.io/name: gruserve
  ports:
    - name: http
      port: 8000
      targetPort: http
    - name: grpc
      port: 8001
      targetPort: grpc
      appProtocol: kubernetes.io/h2c
