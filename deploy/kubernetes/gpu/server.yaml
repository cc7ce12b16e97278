apiVersion: apps/v1
kind: Deployment
metadata:
  name: tensorsplice
  namespace: tensorsplice
spec:
  # There may be no spare GPU for a new pod until an old one has gone.
  strategy:
    rollingUpdate:
      maxSurge: 0
      maxUnavailable: 1
  template:
    spec:
      # Where NVIDIA's is not the nodes' default runtime, add runtimeClassName: nvidia.
      tolerations:
        - key: nvidia.com/gpu
          operator: Exists
          effect: NoSchedule
      containers:
        - name: server
          # A GiB more than the base, for the driver and the pinned arenas.
          resources:
            requests:
              memory: 5Gi
            limits:
              memory: 5Gi
              nvidia.com/gpu: 1
