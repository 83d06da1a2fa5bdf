# Three replicas on a PostgreSQL that you provide. Make the namespace and the secret as in ../kubernetes, then:
#   kubectl -n reknit create secret generic reknit-database --from-literal=url=postgresql://USER:PASSWORD@HOST/DATABASE
#   kubectl apply -k deploy/kubernetes-postgres
# To move from ../kubernetes, back up and restore first, and delete its StatefulSet: these fields cannot change in place.
apiVersion: kustomize.config.k8s.io/v1beta1
kind: Kustomization
namespace: reknit
resources:
  - ../kubernetes
  - budget.yaml
patches:
  - path: replicas.yaml
