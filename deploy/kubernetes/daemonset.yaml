# One cache for each node, which its jobs share and which outlives them. daemonset-job.yaml uses it.
# Each node needs the directory first, on a local disk, from its image or bootstrap script:
#   install -d -o 10001 -g 10001 -m 0700 /var/cache/tiercache
# The nodes read from each other, under a secret that must exist first:
#   kubectl create secret generic tiercache-peers --from-literal=secret="$(openssl rand -hex 32)"
apiVersion: v1
kind: ServiceAccount
metadata:
  name: tiercache # give this account read access to the buckets
---
# It is headless, so its name has the address of every daemon that is ready.
apiVersion: v1
kind: Service
metadata:
  name: tiercache-peers
spec:
  clusterIP: None
  selector:
    app.kubernetes.io/name: tiercache
  ports:
    - {name: tiercache-peer, port: 9478}
---
apiVersion: apps/v1
kind: DaemonSet
metadata:
  name: tiercache
spec:
  selector:
    matchLabels:
      app.kubernetes.io/name: tiercache
  # The old daemon holds the directory until it has gone, so the new one cannot start beside it.
  updateStrategy:
    type: RollingUpdate
    rollingUpdate: {maxSurge: 0, maxUnavailable: 1}
  template:
    metadata:
      labels:
        app.kubernetes.io/name: tiercache
      annotations:
        prometheus.io/scrape: "true"
        prometheus.io/port: "9477"
    spec:
      serviceAccountName: tiercache
      terminationGracePeriodSeconds: 60
      tolerations:
        - {key: nvidia.com/gpu, operator: Exists, effect: NoSchedule}
      securityContext:
        runAsNonRoot: true
        runAsUser: 10001
        runAsGroup: 10001
        seccompProfile: {type: RuntimeDefault}
      containers:
        - name: tiercache
          image: registry.example.com/tiercache:latest
          args: [serve]
          env:
            - {name: TIERCACHE_DIR, value: /var/cache/tiercache}
            - {name: TIERCACHE_LISTEN, value: "0.0.0.0:9477"}
            - {name: TIERCACHE_LOG_FORMAT, value: json}
            - {name: TIERCACHE_RAM_LIMIT, value: 32GiB}
            - {name: TIERCACHE_DISK_LIMIT, value: 1TiB}
            - {name: TIERCACHE_PEERS, value: "tiercache-peers:9478"}
            - {name: TIERCACHE_PEER_LISTEN, value: ":9478"} # "[::]:9478" in an IPv6 cluster
            - name: TIERCACHE_PEER_SECRET
              valueFrom:
                secretKeyRef: {name: tiercache-peers, key: secret}
          ports:
            - {name: tiercache-http, containerPort: 9477}
          startupProbe:
            httpGet: {path: /healthz, port: tiercache-http}
            periodSeconds: 2
            failureThreshold: 150
          readinessProbe:
            httpGet: {path: /readyz, port: tiercache-http}
            timeoutSeconds: 5
          livenessProbe:
            httpGet: {path: /healthz, port: tiercache-http}
            timeoutSeconds: 5
            failureThreshold: 6
          resources:
            requests: {cpu: "1", memory: 33Gi}
            limits: {memory: 33Gi}
          securityContext:
            allowPrivilegeEscalation: false
            readOnlyRootFilesystem: true
            capabilities: {drop: [ALL]}
          volumeMounts:
            - {name: cache, mountPath: /var/cache/tiercache}
            - {name: tmp, mountPath: /tmp}
      volumes:
        - name: cache
          hostPath: {path: /var/cache/tiercache, type: Directory}
        - name: tmp
          emptyDir: {sizeLimit: 1Gi}
