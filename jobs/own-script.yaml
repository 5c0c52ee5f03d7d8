# A service needs --script-root examples. `gsbp compare` judges it by the accuracy that it logs.
name: own-script
script: {path: examples/as_a_job.py, args: [--steps, 200], score: accuracy, goal: maximize}
compression: {ratio: auto}
cluster: {workers: 2}
