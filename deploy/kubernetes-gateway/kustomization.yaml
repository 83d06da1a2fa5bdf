# The supervisor of ../kubernetes, and two gateways that share its reknit.yaml and its secret.
# kubectl -n reknit create secret tls reknit-gateway-tls --cert=chain.pem --key=key.pem
# kubectl apply -k deploy/kubernetes-gateway
apiVersion: kustomize.config.k8s.io/v1beta1
kind: Kustomization
namespace: reknit
resources:
  - ../kubernetes
  - gateway.yaml
images:
  # Name the image here too.
  - name: reknit
    newName: reknit
    newTag: 0.1.0
