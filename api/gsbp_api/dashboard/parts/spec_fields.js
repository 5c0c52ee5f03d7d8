// The form's fields: [place in the spec, label, kind, hint]. A kind is a name in `KINDS` of
// field.js, a list of values, or the name of a list that the service offers.
export const SECTIONS = [
  {
    title: "Model",
    main: [
      ["name", "Job name", "text"],
      ["model.name", "Model", "models", "A built-in name, or module:factory"],
      ["model.weights", "Starting weights", "text", "DEFAULT, or a file; empty for random"],
    ],
    more: [
      ["model.freeze", "Frozen layers", "words", "Such as conv1, layer1"],
      ["model.freeze_batch_norm", "Freeze batch norm", "truth"],
      ["model.small_stem", "Stem for small images", "truth"],
      ["model.options", "Model options", "json"],
      ["task", "Task", ["classification", "detection"]],
    ],
  },
  {
    title: "Data",
    main: [
      ["data.name", "Source", "sources"],
      ["data.path", "Path", "text", "As the workers see it"],
      ["data.image_size", "Image size", "number", "In pixels; empty to let the data decide"],
    ],
    more: [
      [
        "data.augment",
        "Augmentation",
        "words",
        "flip, crop, resized_crop, color_jitter, trivial_augment; or none",
      ],
      ["data.train_split", "Training split", "text"],
      ["data.validation_split", "Validation split", "text"],
      ["data.validation_fraction", "Share held out", "number"],
      ["data.unreadable", "Unreadable images", ["fail", "skip"]],
      ["data.options", "Data options", "json"],
    ],
  },
  {
    title: "Compression",
    main: [
      ["compression.method", "Method", "methods"],
      ["compression.ratio", "Ratio", "number", "How many times fewer bytes; or auto, to follow the link"],
      ["compression.delay", "Delay", "number", "1 runs the exchange beside the next step; auto chooses it"],
    ],
    more: [
      ["compression.options", "Method options", "json", 'Such as {"temperature": 0}'],
      ["compression.workers_per_replica", "Workers per replica", "number"],
      ["compression.decisions", "Decisions to replay", "json", "Those of an earlier run with auto"],
    ],
  },
  {
    title: "Training",
    main: [
      ["training.epochs", "Epochs", "number"],
      ["training.batch_size", "Batch size", "number", "For each worker"],
      ["optimizer.lr", "Peak learning rate", "number", "Empty: 0.1 for SGD, 0.001 for AdamW"],
    ],
    more: [
      ["optimizer.name", "Optimizer", ["sgd", "adamw"]],
      ["optimizer.momentum", "Momentum", "number"],
      ["optimizer.nesterov", "Nesterov", "truth"],
      ["optimizer.weight_decay", "Weight decay", "number"],
      ["optimizer.clip_norm", "Longest gradient", "number", "Empty: no clipping"],
      ["optimizer.schedule", "Schedule", ["linear", "cosine", "constant"]],
      ["optimizer.warmup_fraction", "Share of warm-up", "number"],
      ["training.seed", "Seed", "number"],
      ["training.max_steps", "Most steps", "number"],
      ["training.precision", "Precision", ["fp32", "bf16", "auto"]],
      ["training.loss", "Own loss", "text", "module:factory"],
      ["training.log_every_steps", "Steps between records", "number"],
      ["training.eval_every_steps", "Steps between evaluations", "number"],
      ["training.tensorboard", "TensorBoard files", "truth"],
      ["checkpoint.every_s", "Seconds between checkpoints", "number", "Or none"],
      ["checkpoint.every_steps", "Steps between checkpoints", "number"],
      ["checkpoint.keep", "Checkpoints kept", "number"],
    ],
  },
  {
    title: "Cluster",
    main: [
      ["cluster.workers", "Workers", "number"],
      ["cluster.use_gpu", "Use GPUs", "truth", "One for each worker"],
    ],
    more: [
      ["cluster.min_workers", "Fewest workers", "number", "Go on with so few while nodes are away"],
      ["cluster.cpus_per_worker", "CPUs per worker", "number"],
      ["cluster.network_interface", "Network interface", "text"],
      ["cluster.max_failures", "Restarts after faults", "number"],
      ["cluster.timeout_s", "Exchange timeout, s", "number"],
      ["cluster.setup_timeout_s", "Set-up timeout, s", "number"],
      ["cluster.scale_up_wait_s", "Wait for an autoscaler, s", "number"],
      ["cluster.stop_timeout_s", "Stop timeout, s", "number"],
      ["cluster.storage_timeout_s", "Storage timeout, s", "number"],
    ],
  },
];

export const COMPARISON_FIELDS = [
  ["methods", "Methods", "words", "Such as gsbp, powersgd, topk. Dense always runs."],
  ["ratios", "Ratios", "numbers", "Such as 30, 100, auto"],
  ["seeds", "Seeds", "numbers", "Three or more give a useful interval"],
  ["target", "Target score", "number", "0 to 1; empty for just under dense's"],
];

export const PRESETS = {
  "Digits (needs no data)": { name: "digits" },
  "CIFAR-10 (downloaded)": {
    name: "cifar10",
    data: { name: "cifar10" },
    optimizer: { lr: 0.2 },
    training: { epochs: 4 },
    cluster: { workers: 4 },
  },
  "Fine-tune on my images": {
    name: "fine-tune",
    model: { name: "resnet18", weights: "DEFAULT" },
    data: { name: "image_folder", augment: ["resized_crop", "flip"] },
    optimizer: { lr: 0.01, schedule: "cosine" },
    training: { epochs: 10 },
  },
  "Detect objects (VOC)": {
    name: "detector",
    model: { name: "ssdlite320_mobilenet_v3_large" },
    data: { name: "voc" },
    optimizer: { lr: 0.03, schedule: "cosine" },
    training: { epochs: 16, batch_size: 4 },
  },
};
