# kubectl create namespace reknit
# kubectl -n reknit create secret generic reknit --from-env-file=deploy/.env
# kubectl apply -k deploy/kubernetes
apiVersion: kustomize.config.k8s.io/v1beta1
kind: Kustomization
namespace: reknit
resources:
  - supervisor.yaml
configMapGenerator:
  - name: reknit
    files: [reknit.yaml]
images:
  # Build deploy/Dockerfile, push it, and name it here.
  - name: reknit
    newName: reknit
    newTag: 0.1.0
