# A cluster for the Dask Kubernetes operator, which must be installed. It is reached by address, and admits only
# holders of a TLS certificate that you make for it. The pods do not start without that secret.
#
#   (umask 077; openssl req -x509 -newkey rsa:3072 -nodes -days 365 -subj /CN=dask -keyout key.pem -out cert.pem)
#   kubectl create secret generic scalable-fa-tls --from-file=cert.pem --from-file=key.pem
#   kubectl apply -f kubernetes.yaml
#   kubectl port-forward service/scalable-fa-scheduler 8786:8786 &
#   export DASK_DISTRIBUTED__COMM__TLS__CA_FILE=$PWD/cert.pem
#   export DASK_DISTRIBUTED__COMM__TLS__CLIENT__CERT=$PWD/cert.pem
#   export DASK_DISTRIBUTED__COMM__TLS__CLIENT__KEY=$PWD/key.pem
#   scalable-fa fit s3://BUCKET/data.zarr ... --cluster tls://127.0.0.1:8786
#   kubectl delete -f kubernetes.yaml; kubectl delete secret scalable-fa-tls; rm key.pem cert.pem
#
# Replace both images with one that has scalable-fa and its s3 extra, at the versions that the command has.
# The pods do not see your disk: keep the input, and results with a value for each row, in object storage.
#
# The dashboard has no password, so it is on the pod's loopback: `kubectl port-forward POD 8787` reaches it.
# The operator cannot reach the scheduler either. So use no autoscaler, and to shrink the cluster, make it anew.

apiVersion: kubernetes.dask.org/v1
kind: DaskCluster
metadata:
  name: scalable-fa
spec:
  worker:
    replicas: 8
    spec:
      containers:
        - name: worker
          image: YOUR-IMAGE
          args:
            - dask
            - worker
            - --name=$(DASK_WORKER_NAME)
            # One thread in each pod: Zarr decodes through one thread in each process.
            - --nthreads=1
            # Below the pod's limit, so that Dask spills before the kernel kills. A fit plans for 60% of it.
            - --memory-limit=3.5GiB
            # Pods have no time limit. A restart now and then returns memory that the allocator holds on to.
            - --lifetime=6h
            - --lifetime-stagger=30m
            - --lifetime-restart
            - --no-dashboard
            - --dashboard-address=127.0.0.1:0
            - --tls-ca-file=/tls/cert.pem
            - --tls-cert=/tls/cert.pem
            - --tls-key=/tls/key.pem
            - tls://scalable-fa-scheduler:8786
          resources:
            requests: {cpu: "1", memory: 4Gi}
            limits: {memory: 4Gi}
          envFrom:
            # AWS_ACCESS_KEY_ID, AWS_SECRET_ACCESS_KEY and, if it is not Amazon's, AWS_ENDPOINT_URL.
            - secretRef: {name: scalable-fa-s3, optional: true}
          volumeMounts: [{name: tls, mountPath: /tls, readOnly: true}]
      volumes: [{name: tls, secret: {secretName: scalable-fa-tls}}]
  scheduler:
    spec:
      containers:
        - name: scheduler
          image: YOUR-IMAGE
          args:
            - dask
            - scheduler
            - --dashboard-address=127.0.0.1:8787
            - --protocol=tls
            - --tls-ca-file=/tls/cert.pem
            - --tls-cert=/tls/cert.pem
            - --tls-key=/tls/key.pem
          env:
            # A task is blamed for each worker that ends under it, and pods are evicted for many reasons.
            - {name: DASK_DISTRIBUTED__SCHEDULER__ALLOWED_FAILURES, value: "10"}
          ports:
            - {name: tcp-comm, containerPort: 8786, protocol: TCP}
          readinessProbe:
            # From inside the pod, because an httpGet probe cannot reach its loopback.
            exec:
              command: [python, -c, "import socket; socket.create_connection(('127.0.0.1', 8787))"]
            timeoutSeconds: 5
            periodSeconds: 5
          resources:
            requests: {cpu: "1", memory: 4Gi}
            limits: {memory: 4Gi}
          volumeMounts: [{name: tls, mountPath: /tls, readOnly: true}]
      volumes: [{name: tls, secret: {secretName: scalable-fa-tls}}]
    service:
      type: ClusterIP
      selector:
        dask.org/cluster-name: scalable-fa
        dask.org/component: scheduler
      ports:
        - {name: tcp-comm, port: 8786, targetPort: tcp-comm, protocol: TCP}
