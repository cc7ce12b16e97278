apiVersion: 1
providers:
  - name: tensorsplice
    type: file
    options:
      path: /etc/grafana/dashboards
