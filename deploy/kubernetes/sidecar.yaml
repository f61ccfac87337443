# A training job with a cache of its own. Native sidecars need Kubernetes 1.29 or later.
# Change the images, the dataset's URL, the service account and the sizes.
apiVersion: batch/v1
kind: Job
metadata:
  name: train
spec:
  backoffLimit: 3
  template:
    metadata:
      labels:
        app.kubernetes.io/name: train
      annotations:
        prometheus.io/scrape: "true"
        prometheus.io/port: "9477"
    spec:
      restartPolicy: Never
      serviceAccountName: train
      terminationGracePeriodSeconds: 60
      # One user for every container: the daemon answers only its own.
      securityContext:
        runAsNonRoot: true
        runAsUser: 10001
        runAsGroup: 10001
        seccompProfile: {type: RuntimeDefault}
      initContainers:
        - name: tiercache
          image: registry.example.com/tiercache:latest
          args: [serve]
          restartPolicy: Always # a sidecar: it starts first, and stops after the job
          env:
            - {name: TIERCACHE_DIR, value: /cache/tiercache}
            - {name: TIERCACHE_LISTEN, value: "0.0.0.0:9477"}
            - {name: TIERCACHE_LOG_FORMAT, value: json}
            - {name: TIERCACHE_RAM_LIMIT, value: 8GiB}
            - {name: TIERCACHE_DISK_LIMIT, value: 200GiB}
          ports:
            - {name: tiercache-http, containerPort: 9477}
          startupProbe:
            httpGet: {path: /readyz, port: tiercache-http}
            periodSeconds: 1
            failureThreshold: 120
          livenessProbe:
            httpGet: {path: /healthz, port: tiercache-http}
            timeoutSeconds: 5
            failureThreshold: 6
          # The RAM tier counts against this container, not the trainer.
          resources:
            requests: {cpu: "1", memory: 9Gi, ephemeral-storage: 210Gi}
            limits: {memory: 9Gi}
          securityContext:
            allowPrivilegeEscalation: false
            readOnlyRootFilesystem: true
            capabilities: {drop: [ALL]}
          volumeMounts:
            - {name: cache, mountPath: /cache}
            - {name: tmp, mountPath: /tmp}
        # The first 50 GiB. While it trains, the loader prefetches the rest.
        - name: warm
          image: registry.example.com/tiercache:latest
          args: [warm, "s3://bucket/imagenet/train/", --best-effort, --bytes, 50GiB]
          env:
            - {name: TIERCACHE_DIR, value: /cache/tiercache}
            - {name: TIERCACHE_AUTOSTART, value: "false"}
            - {name: TIERCACHE_JOB, value: train}
          resources:
            requests: {cpu: 250m, memory: 1Gi}
            limits: {memory: 2Gi}
          securityContext:
            allowPrivilegeEscalation: false
            readOnlyRootFilesystem: true
            capabilities: {drop: [ALL]}
          volumeMounts:
            - {name: cache, mountPath: /cache}
            - {name: tmp, mountPath: /tmp}
      containers:
        - name: train
          image: registry.example.com/train:latest
          command: [python, train.py]
          env:
            - {name: TIERCACHE_DIR, value: /cache/tiercache}
            - {name: TIERCACHE_AUTOSTART, value: "false"}
            - {name: TIERCACHE_JOB, value: train}
          resources:
            requests: {cpu: "8", memory: 32Gi}
            limits: {memory: 32Gi, nvidia.com/gpu: 1}
          securityContext:
            allowPrivilegeEscalation: false
            capabilities: {drop: [ALL]}
          volumeMounts:
            - {name: cache, mountPath: /cache}
      volumes:
        - name: cache
          emptyDir: {sizeLimit: 210Gi}
        - name: tmp
          emptyDir: {sizeLimit: 1Gi}
