# A vLLM server that shares its node's pool with every other such pod.
apiVersion: v1
kind: Pod
metadata:
  name: vllm
spec:
  nodeSelector: {kvstore: "on"}
  securityContext:
    supplementalGroups: [10001]  # the pool's group; root needs it too
  initContainers:
    - name: wait-for-the-pool
      image: kvstore:0.1.0
      command: [sh, -c, "until kvstore status --pool /kvstore; do sleep 2; done"]
      volumeMounts:
        - {name: pool, mountPath: /kvstore}
  containers:
    - name: vllm
      image: kvstore-vllm:0.1.0
      command: [vllm, serve, HuggingFaceTB/SmolLM2-135M-Instruct]
      args:  # from: kvstore args vllm --pool /kvstore
        - --kv-transfer-config
        - >-
          {"kv_connector": "KVStoreConnector",
          "kv_connector_module_path": "kvstore.connectors.vllm.connector",
          "kv_role": "kv_both", "kv_load_failure_policy": "recompute",
          "kv_connector_extra_config": {"pool": "/kvstore"}}
      ports:
        - {name: http, containerPort: 8000}
      resources:
        limits: {nvidia.com/gpu: 1}
      volumeMounts:
        - {name: pool, mountPath: /kvstore}
        - {name: shm, mountPath: /dev/shm}
  volumes:
    - name: pool
      hostPath: {path: /dev/shm/kvstore, type: DirectoryOrCreate}
    - name: shm  # the engine's own, between its processes
      emptyDir: {medium: Memory}
