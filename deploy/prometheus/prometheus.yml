global:
  scrape_interval: 5s
  evaluation_interval: 15s

rule_files:
  - rules.yml

scrape_configs:
  # The alerts on replicas that are down go by this job name.
  - job_name: tensorsplice
    static_configs:
      - targets: ["tensorsplice:9464"]
