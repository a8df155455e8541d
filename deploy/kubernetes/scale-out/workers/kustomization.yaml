# A worker is the trainer's pod with another command.
apiVersion: kustomize.config.k8s.io/v1beta1
kind: Kustomization
resources: [../../base]
nameSuffix: -join
patches:
  - target: {name: "stream-ftrl-server", kind: Deployment}
    patch: "{$patch: delete, apiVersion: apps/v1, kind: Deployment, metadata: {name: any}}"
  - target: {kind: Service}
    patch: "{$patch: delete, apiVersion: v1, kind: Service, metadata: {name: any}}"
  - target: {kind: Deployment}
    options: {allowNameChange: true}
    patch: |
      - {op: replace, path: /metadata/name, value: stream-ftrl-worker}
      - {op: add, path: /metadata/labels, value: {role: worker}}
      - {op: replace, path: /spec/replicas, value: 3}
      - {op: replace, path: /spec/strategy, value: {type: RollingUpdate}}
      - {op: replace, path: /spec/selector/matchLabels/app.kubernetes.io~1component, value: worker}
      - {op: replace, path: /spec/template/metadata/labels/app.kubernetes.io~1component, value: worker}
      - {op: replace, path: /spec/template/spec/terminationGracePeriodSeconds, value: 30}
      - {op: replace, path: /spec/template/spec/containers/0/args/0, value: join}
      - op: replace
        path: /spec/template/spec/containers/0/resources
        value: {requests: {cpu: "1", memory: 1Gi}, limits: {memory: 1Gi}}
