apiVersion: kustomize.config.k8s.io/v1beta1
kind: Kustomization

resources:
  - ../base

configMapGenerator:
  - name: tensorsplice
    namespace: tensorsplice
    behavior: merge
    literals:
      # Every request and table goes to the GPU, and a pod without a usable one exits, saying why.
      - TENSORSPLICE_DEVICE=cuda
      - TENSORSPLICE_DEVICE_MEMORY=4GiB
      # Where GKE mounts the driver. The NVIDIA runtime puts it on the default path.
      - LD_LIBRARY_PATH=/usr/local/nvidia/lib64

patches:
  - path: server.yaml
  - path: scaling.yaml
