apiVersion: autoscaling/v2
kind: HorizontalPodAutoscaler
metadata:
  name: tensorsplice
  namespace: tensorsplice
spec:
  minReplicas: 2
  maxReplicas: 4
