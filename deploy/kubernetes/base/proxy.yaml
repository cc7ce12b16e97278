# The address that callers use. A Service balances connections; the nginx behind it balances calls.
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
  # This times max_conns in nginx.conf must stay under the server's --max-connections.
  replicas: 2
  selector:
    matchLabels:
      app.kubernetes.io/name: tensorsplice-proxy
  template:
    metadata:
      labels:
        app.kubernetes.io/name: tensorsplice-proxy
    spec:
      # More than the sleep before stopping plus worker_shutdown_timeout in nginx.conf.
      terminationGracePeriodSeconds: 30
      automountServiceAccountToken: false
      securityContext:
        runAsNonRoot: true
        runAsUser: 101
        runAsGroup: 101
        seccompProfile:
          type: RuntimeDefault
        # Ends the calls that wait on a replica which has vanished. Linux's default takes two hours.
        sysctls:
          - name: net.ipv4.tcp_keepalive_time
            value: "30"
          - name: net.ipv4.tcp_keepalive_intvl
            value: "10"
          - name: net.ipv4.tcp_keepalive_probes
            value: "3"
      topologySpreadConstraints:
        - topologyKey: kubernetes.io/hostname
          maxSkew: 1
          whenUnsatisfiable: ScheduleAnyway
          labelSelector:
            matchLabels:
              app.kubernetes.io/name: tensorsplice-proxy
      containers:
        - name: nginx
          # Its stop signal is SIGQUIT, on which nginx lets open calls finish.
          image: docker.io/nginxinc/nginx-unprivileged:1.31
          command: [sh, /etc/proxy/proxy.sh]
          env:
            - name: NAMESPACE
              valueFrom:
                fieldRef:
                  fieldPath: metadata.namespace
            # In full, since nginx does not try search domains.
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
              memory: 2Gi
            # More than the buffers of every call that nginx.conf admits.
            limits:
              memory: 2Gi
          readinessProbe:
            httpGet:
              path: /ready
              port: status
            periodSeconds: 5
            timeoutSeconds: 4
          livenessProbe:
            tcpSocket:
              port: status
          lifecycle:
            # Goes on accepting while the Service learns that the pod is leaving.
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
              mountPath: /etc/proxy
              readOnly: true
            # For the filled-in configuration and the pid file.
            - name: scratch
              mountPath: /tmp
      volumes:
        - name: configuration
          configMap:
            name: tensorsplice-proxy
        - name: scratch
          emptyDir:
            medium: Memory
            sizeLimit: 16Mi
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
