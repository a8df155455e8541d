# Join workers, and a trainer that learns from their examples.
apiVersion: kustomize.config.k8s.io/v1beta1
kind: Kustomization
resources: [../base, workers]
patches:
  - target: {kind: Deployment, name: stream-ftrl-trainer, labelSelector: "!role"}
    patch: |
      - {op: replace, path: /spec/template/spec/containers/0/args/0, value: train}
