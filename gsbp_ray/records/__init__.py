"""The plain records that runs store and report. Nothing here imports torch."""
