# The address that callers use. A Service balances connections; the HAProxy behind it balances calls.
apiVersion: v1
kind: Service
metadata:
  name: tensorsplice
spec:
  selector:
    app.kubernetes.io/name: tensorsplice-proxy
  ports:
    - name: grpc
      port: 50051
      appProtocol: kubernetes.io/h2c
---
apiVersion: apps/v1
kind: Deployment
metadata:
  name: tensorsplice-proxy
spec:
  replicas: 2
  selector:
    matchLabels:
      app.kubernetes.io/name: tensorsplice-proxy
  template:
    metadata:
      labels:
        app.kubernetes.io/name: tensorsplice-proxy
    spec:
      # More than the sleep before stopping plus hard-stop-after in haproxy.cfg.
      terminationGracePeriodSeconds: 30
      automountServiceAccountToken: false
      securityContext:
        runAsNonRoot: true
        runAsUser: 99
        runAsGroup: 99
        seccompProfile:
          type: RuntimeDefault
      topologySpreadConstraints:
        - topologyKey: kubernetes.io/hostname
          maxSkew: 1
          whenUnsatisfiable: ScheduleAnyway
          labelSelector:
            matchLabels:
              app.kubernetes.io/name: tensorsplice-proxy
      containers:
        - name: haproxy
          image: docker.io/library/haproxy:2.6
          env:
            - name: NAMESPACE
              valueFrom:
                fieldRef:
                  fieldPath: metadata.namespace
            # In full, since HAProxy does not try search domains.
            - name: REPLICAS_NAME
              value: tensorsplice-replicas.$(NAMESPACE).svc.cluster.local
          ports:
            - name: grpc
              containerPort: 50051
            - name: status
              containerPort: 8404
          resources:
            requests:
              cpu: "2"
              memory: 1Gi
            limits:
              memory: 1Gi
          readinessProbe:
            httpGet:
              path: /ready
              port: status
            periodSeconds: 5
          livenessProbe:
            tcpSocket:
              port: status
          lifecycle:
            preStop:
              sleep:
                seconds: 5
          securityContext:
            allowPrivilegeEscalation: false
            readOnlyRootFilesystem: true
            capabilities:
              drop: [ALL]
          volumeMounts:
            - name: configuration
              mountPath: /usr/local/etc/haproxy
              readOnly: true
      volumes:
        - name: configuration
          configMap:
            name: tensorsplice-proxy
---
apiVersion: policy/v1
kind: PodDisruptionBudget
metadata:
  name: tensorsplice-proxy
spec:
  maxUnavailable: 1
  unhealthyPodEvictionPolicy: AlwaysAllow
  selector:
    matchLabels:
      app.kubernetes.io/name: tensorsplice-proxy
