# A job that reads through its node's daemon. It names no store, so it reads with the daemon's identity.
apiVersion: batch/v1
kind: Job
metadata:
  name: train
spec:
  backoffLimit: 3
  template:
    spec:
      restartPolicy: Never
      # The daemon's user: without TIERCACHE_GROUP it answers only its own.
      securityContext:
        runAsNonRoot: true
        runAsUser: 10001
        runAsGroup: 10001
        seccompProfile: {type: RuntimeDefault}
      containers:
        - name: train
          image: registry.example.com/train:latest
          command: [python, train.py]
          env:
            - {name: TIERCACHE_DIR, value: /var/cache/tiercache}
            - {name: TIERCACHE_AUTOSTART, value: "false"}
            - name: TIERCACHE_JOB
              valueFrom:
                fieldRef: {fieldPath: "metadata.labels['batch.kubernetes.io/job-name']"}
          resources:
            requests: {cpu: "8", memory: 32Gi}
            limits: {memory: 32Gi, nvidia.com/gpu: 1}
          securityContext:
            allowPrivilegeEscalation: false
            capabilities: {drop: [ALL]}
          # The directory, not the socket, which a restarted daemon makes anew.
          volumeMounts:
            - {name: cache, mountPath: /var/cache/tiercache}
      volumes:
        - name: cache
          hostPath: {path: /var/cache/tiercache, type: Directory}
