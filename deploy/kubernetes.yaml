# Build the image from the Dockerfile, then:
#
#   kubectl create secret generic humpyard --from-literal HUMPYARD_ADMIN_TOKEN=... --from-literal ORDERS_TOKEN=...
#   kubectl apply --filename deploy/kubernetes.yaml
#
# An edit to the ConfigMap is loaded without a restart.

apiVersion: v1
kind: ConfigMap
metadata:
  name: humpyard-pipelines
data:
  orders.yaml: |
    sources:
      placed:
        http: { listen: "0.0.0.0:8080", token: "${ORDERS_TOKEN}" }
    stages:
      - delay: { for: 30m }
    sinks:
      shop:
        http: { url: "http://shop/orders/{{ body.id }}/expire" }
---
apiVersion: v1
kind: Service
metadata:
  name: humpyard
spec:
  selector: { app: humpyard }
  ports: [{ name: orders, port: 80, targetPort: orders }]
---
# A StatefulSet, since the data folder holds messages. With HUMPYARD_STORE, a Deployment with no volume will do.
apiVersion: apps/v1
kind: StatefulSet
metadata:
  name: humpyard
spec:
  serviceName: humpyard
  replicas: 1
  selector:
    matchLabels: { app: humpyard }
  template:
    metadata:
      labels: { app: humpyard }
    spec:
      # Or the Service above would set variables whose names begin with HUMPYARD_.
      enableServiceLinks: false
      securityContext: { runAsNonRoot: true, fsGroup: 10001, fsGroupChangePolicy: OnRootMismatch }
      containers:
        - name: humpyard
          image: humpyard:0.2.0
          args: [run, --admin, "0.0.0.0:4870", --log-format, json]
          envFrom: [secretRef: { name: humpyard }]
          ports:
            - { name: orders, containerPort: 8080 }
            - { name: admin, containerPort: 4870 }
          livenessProbe:
            httpGet: { path: /healthz, port: admin }
          readinessProbe:
            httpGet: { path: /readyz, port: admin }
          resources:
            requests: { cpu: 250m, memory: 512Mi }
          securityContext:
            allowPrivilegeEscalation: false
            capabilities: { drop: [ALL] }
          volumeMounts:
            # Without a subPath, which would not see edits.
            - { name: pipelines, mountPath: /etc/humpyard/pipelines, readOnly: true }
            - { name: data, mountPath: /var/lib/humpyard }
      volumes:
        - { name: pipelines, configMap: { name: humpyard-pipelines } }
  volumeClaimTemplates:
    - metadata: { name: data }
      spec:
        accessModes: [ReadWriteOnce]
        # Above --store-limit, which is 32 GiB by default and does not count the store's own overhead.
        resources: { requests: { storage: 64Gi } }
