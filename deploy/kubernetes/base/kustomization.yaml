apiVersion: kustomize.config.k8s.io/v1beta1
kind: Kustomization
resources: [trainer.yaml, server.yaml]
configMapGenerator:
  - {name: stream-ftrl, files: [config.yaml]}
images:
  - {name: stream-ftrl, newName: registry.example.com/stream-ftrl, newTag: 0.3.0}
