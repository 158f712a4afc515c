# A cluster for the Dask Kubernetes operator, which must be installed. It is reached by address:
#
#   kubectl apply -f kubernetes.yaml
#   kubectl port-forward service/scalable-fa-scheduler 8786:8786 &
#   scalable-fa fit s3://BUCKET/data.zarr ... --cluster tcp://127.0.0.1:8786
#   kubectl delete -f kubernetes.yaml
#
# Replace both images with one that has scalable-fa and its s3 extra, at the versions that the command has.
# The pods do not see your disk: keep the input, and results with a value for each row, in object storage.
#
# Whoever reaches the scheduler's or a worker's port can run code in these pods. To turn on TLS:
#   (umask 077; openssl req -x509 -newkey rsa:3072 -nodes -days 365 -subj /CN=dask -keyout key.pem -out cert.pem)
#   kubectl create secret generic scalable-fa-tls --from-file=cert.pem --from-file=key.pem
# then uncomment the lines that start with "#tls", give the command the `distributed.comm` settings that slurm.yaml
# shows (in ~/.config/dask/), and use tls://127.0.0.1:8786.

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
            #tls - --tls-ca-file=/tls/cert.pem
            #tls - --tls-cert=/tls/cert.pem
            #tls - --tls-key=/tls/key.pem
            #tls - tls://scalable-fa-scheduler:8786
          resources:
            requests: {cpu: "1", memory: 4Gi}
            limits: {memory: 4Gi}
          envFrom:
            # AWS_ACCESS_KEY_ID, AWS_SECRET_ACCESS_KEY and, if it is not Amazon's, AWS_ENDPOINT_URL.
            - secretRef: {name: scalable-fa-s3, optional: true}
          #tls volumeMounts: [{name: tls, mountPath: /tls, readOnly: true}]
      #tls volumes: [{name: tls, secret: {secretName: scalable-fa-tls}}]
  scheduler:
    spec:
      containers:
        - name: scheduler
          image: YOUR-IMAGE
          args:
            - dask
            - scheduler
            #tls - --protocol=tls
            #tls - --tls-ca-file=/tls/cert.pem
            #tls - --tls-cert=/tls/cert.pem
            #tls - --tls-key=/tls/key.pem
          env:
            # A task is blamed for each worker that ends under it, and pods are evicted for many reasons.
            - {name: DASK_DISTRIBUTED__SCHEDULER__ALLOWED_FAILURES, value: "10"}
          ports:
            - {name: tcp-comm, containerPort: 8786, protocol: TCP}
            - {name: http-dashboard, containerPort: 8787, protocol: TCP}
          readinessProbe:
            httpGet: {port: http-dashboard, path: /health}
            periodSeconds: 5
          resources:
            requests: {cpu: "1", memory: 4Gi}
            limits: {memory: 4Gi}
          #tls volumeMounts: [{name: tls, mountPath: /tls, readOnly: true}]
      #tls volumes: [{name: tls, secret: {secretName: scalable-fa-tls}}]
    service:
      type: ClusterIP  # never a LoadBalancer or NodePort without TLS
      selector:
        dask.org/cluster-name: scalable-fa
        dask.org/component: scheduler
      ports:
        - {name: tcp-comm, port: 8786, targetPort: tcp-comm, protocol: TCP}
        - {name: http-dashboard, port: 8787, targetPort: http-dashboard, protocol: TCP}
