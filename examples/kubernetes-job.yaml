# One pod for each pipeline stage, from bucket to bucket, with no volume.
#   kubectl create secret generic s3 --from-literal=AWS_ACCESS_KEY_ID=... --from-literal=AWS_SECRET_ACCESS_KEY=...
#   kubectl apply -f examples/kubernetes-job.yaml
apiVersion: batch/v1
kind: Job
metadata:
  name: export-llama
spec:
  completionMode: Indexed
  completions: 2 # PP
  parallelism: 2
  backoffLimitPerIndex: 3 # a pod that is run again resumes
  podReplacementPolicy: Failed # never two pods for one stage
  template:
    spec:
      restartPolicy: Never
      containers:
        - name: convert
          image: trtllm-export:cpu # the Dockerfile's cpu target, in your registry
          command: [bash, -c]
          args:
            - |
              first=$((JOB_COMPLETION_INDEX * TP))
              exec trtllm-export convert "$SOURCE" -o "$OUT" --tp "$TP" --pp "$PP" \
                --ranks "$first-$((first + TP - 1))" --json
          env:
            - {name: SOURCE, value: "s3://checkpoints/llama.nemo"}
            - {name: OUT, value: "s3://exports/llama"}
            - {name: TP, value: "2"}
            - {name: PP, value: "2"}
          envFrom:
            - secretRef: {name: s3} # or a service account that has a role
          resources:
            requests: {cpu: "2", memory: 512Mi}
            limits: {memory: 1Gi}
          securityContext:
            readOnlyRootFilesystem: true
            allowPrivilegeEscalation: false
