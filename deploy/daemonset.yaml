# One pool on each node that has the label kvstore=on. See docs/operations.md.
apiVersion: apps/v1
kind: DaemonSet
metadata:
  name: kvstore
spec:
  selector:
    matchLabels: {app: kvstore}
  updateStrategy:
    rollingUpdate: {maxSurge: 0, maxUnavailable: 1}  # a pool takes one daemon at a time
  template:
    metadata:
      labels: {app: kvstore}
      annotations: {prometheus.io/scrape: "true", prometheus.io/port: "9464"}
    spec:
      nodeSelector: {kvstore: "on"}
      tolerations:
        - {key: nvidia.com/gpu, operator: Exists, effect: NoSchedule}
      automountServiceAccountToken: false
      initContainers:
        - name: own-the-directory  # the kubelet makes it for root
          image: kvstore:0.1.0
          command: [sh, -c, "chown 10001:10001 /kvstore && chmod 770 /kvstore"]
          securityContext:
            runAsUser: 0
            capabilities: {drop: [ALL], add: [CHOWN, FOWNER]}
          volumeMounts:
            - {name: pool, mountPath: /kvstore}
      containers:
        - name: kvstore
          image: kvstore:0.1.0
          env:
            - {name: KVSTORE_POOL, value: /kvstore}
            - {name: KVSTORE_SIZE, value: 200GiB}
            - {name: KVSTORE_METRICS_HOST, value: 0.0.0.0}
            - {name: KVSTORE_METRICS_PORT, value: "9464"}
          ports:
            - {name: metrics, containerPort: 9464}
          resources:  # no CPU limit: pinned CPUs could put the whole arena on one NUMA node
            requests: {cpu: "1", memory: 202Gi}
            limits: {memory: 202Gi}
          startupProbe:
            httpGet: {path: /health, port: metrics}
            periodSeconds: 2
            failureThreshold: 450
          readinessProbe:
            httpGet: {path: /health, port: metrics}
            timeoutSeconds: 5
          livenessProbe:
            httpGet: {path: /health, port: metrics}
            timeoutSeconds: 5
          securityContext:
            runAsUser: 10001
            runAsGroup: 10001
            allowPrivilegeEscalation: false
            readOnlyRootFilesystem: true
            capabilities: {drop: [ALL]}
          volumeMounts:
            - {name: pool, mountPath: /kvstore}
      volumes:
        - name: pool  # the node's tmpfs, so that the pool outlives the pod
          hostPath: {path: /dev/shm/kvstore, type: DirectoryOrCreate}
