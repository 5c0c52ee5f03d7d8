# The demo job, with a ratio, a period and a delay that follow the link. The job's page shows them.
name: digits-auto
compression: {method: gsbp, ratio: auto}
