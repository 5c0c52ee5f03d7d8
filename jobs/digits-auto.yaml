# The demo job, with a ratio and a delay that follow the link. The job's page says what they were.
name: digits-auto
compression: {method: gsbp, ratio: auto}
