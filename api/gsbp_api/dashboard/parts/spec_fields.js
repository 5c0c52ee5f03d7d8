// The form's fields: [place in the spec, label, kind, hint]. A kind is a name in `KINDS` of
// field.js, a list of values, or the name of a list that the service offers.
export const SECTIONS = [
  {
    title: "Model",
    main: [
      ["name", "Job name", "text"],
      ["model.name", "Model", "models", "A built-in name, timm:NAME, hf:NAME or module:factory"],
      ["model.weights", "Starting weights", "text", "DEFAULT, or a file; empty for random"],
    ],
    more: [
      ["model.freeze", "Frozen layers", "words", "Such as conv1, layer1"],
      ["model.freeze_batch_norm", "Freeze batch norm", "truth"],
      ["model.small_stem", "Stem for small images", "truth"],
      ["model.options", "Model options", "json"],
      ["model.pretrained", "Pretrained", "truth", "For timm: and hf: models"],
      ["model.lora_rank", "LoRA rank", "number", "For hf: models; empty trains all weights"],
      ["model.lora_alpha", "LoRA alpha", "number", "Empty: twice the rank"],
      ["model.lora_targets", "LoRA layers", "words", "Empty: all linear ones"],
      ["model.base_dtype", "Type of the weights", ["fp32", "bf16", "nf4"], "For hf: models; nf4 is for LoRA"],
      ["model.merge_lora", "Export a merged model", "truth", "And not the adapter"],
      ["model.trust_remote_code", "Run the model's own code", "truth", "The operator must allow it"],
      ["task", "Task", ["classification", "detection", "language", "script"]],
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
        "flip, crop, resized_crop, color_jitter, trivial_augment, rand_augment; or none",
      ],
      ["data.train_split", "Training split", "text"],
      ["data.validation_split", "Validation split", "text"],
      ["data.validation_fraction", "Share held out", "number"],
      ["data.unreadable", "Unreadable images", ["fail", "skip"]],
      ["data.match_case", "Classes differ by case", "truth"],
      ["data.white_level", "White level", "number", "Of images with over 8 bits, such as 4095"],
      ["data.boxes_refer_to", "Boxes refer to the image", ["upright", "stored"]],
      ["data.label_column", "Column of classes", "text", "For csv"],
      ["data.text_column", "Column of text", "text", "For JSON Lines and Parquet"],
      ["data.messages_column", "Column of messages", "text", "Empty for the usual names"],
      ["data.prompt_column", "Column of prompts", "text"],
      ["data.answer_column", "Column of answers", "text"],
      ["data.ignore_columns", "Columns to ignore", "json", 'Of examples, such as ["score"]'],
      ["data.sequence_length", "Tokens in a sequence", "number"],
      ["data.token_type", "Type of the tokens", ["uint16", "uint32"], "In .bin files"],
      ["data.options", "Data options", "json"],
    ],
  },
  {
    title: "Script",
    main: [
      [
        "script.path",
        "Your own script",
        "text",
        "In place of a model and data. It must lie in a script root",
      ],
      ["script.args", "Arguments", "arguments", 'Such as --size small --title "two words"'],
    ],
    more: [
      ["script.requirements", "Requirements file", "text", "From the script's folder"],
      ["script.env", "Variables", "json", 'Such as {"HF_TOKEN": "..."}. The service must allow each'],
      ["script.score", "Score", "text", "The logged figure that a comparison judges"],
      ["script.goal", "Goal of the score", ["minimize", "maximize"]],
      ["script.tolerance", "Tolerance", "number", "Empty: 1% of dense's score"],
      ["script.overrule_compression", "Overrule its compression", "truth"],
    ],
  },
  {
    title: "Compression",
    main: [
      ["compression.method", "Method", "methods"],
      ["compression.ratio", "Ratio", "number", "How many times fewer bytes in steps; or auto, by the link"],
      ["compression.every", "Period", "number", "Steps from one exchange to the next; auto chooses it"],
      ["compression.delay", "Delay", "number", "1 runs the exchange beside the next step; auto chooses it"],
    ],
    more: [
      ["compression.options", "Method options", "json", 'Such as {"temperature": 0}'],
      ["compression.workers_per_replica", "Workers per replica", "number"],
      ["compression.share_state", "Share the state in a node", "truth", "Saves memory"],
      ["compression.decisions", "Decisions to replay", "json", "Those of an earlier run with auto"],
    ],
  },
  {
    title: "Training",
    main: [
      ["training.epochs", "Epochs", "number", "Empty: 14 for images; for text, as the model needs"],
      ["training.batch_size", "Batch size", "number", "For each worker. Empty: 32 for images"],
      [
        "optimizer.lr",
        "Peak learning rate",
        "number",
        "Empty: 0.1 for SGD, 0.001 for AdamW; for text, by the model",
      ],
    ],
    more: [
      [
        "optimizer.name",
        "Optimizer",
        "optimizers",
        "Or module:factory. Empty: sgd for images, adamw for text",
      ],
      ["optimizer.momentum", "Momentum", "number"],
      ["optimizer.nesterov", "Nesterov", "truth"],
      ["optimizer.weight_decay", "Weight decay", "number"],
      ["optimizer.clip_norm", "Longest gradient", "number", "Empty: none for images, 1 for text"],
      ["optimizer.schedule", "Schedule", ["linear", "cosine", "constant", "step"]],
      ["optimizer.milestones", "Milestones", "numbers", "For step: shares of the run"],
      ["optimizer.gamma", "Factor at a milestone", "number"],
      ["optimizer.beta2", "AdamW's second beta", "number"],
      ["optimizer.decay_norms_and_biases", "Decay norms and biases", "truth"],
      ["optimizer.options", "Options of a factory", "json"],
      ["training.accumulation", "Batches in a step", "number", "Gradient accumulation"],
      ["training.label_smoothing", "Label smoothing", "number"],
      ["training.mixup", "MixUp alpha", "number"],
      ["training.cutmix", "CutMix alpha", "number"],
      ["training.ema_decay", "EMA decay", "number", "Score and export an average of the weights"],
      ["training.gradient_checkpointing", "Recompute activations", "truth", "Saves memory"],
      ["training.compile", "Compile the model", "truth"],
      ["training.loader_processes", "Loader processes", "number"],
      ["optimizer.warmup_fraction", "Share of warm-up", "number"],
      ["training.seed", "Seed", "number"],
      ["training.max_steps", "Most steps", "number"],
      ["training.precision", "Precision", ["fp32", "bf16", "auto"]],
      ["training.loss", "Own loss", "text", "module:factory"],
      ["training.log_every_steps", "Steps between records", "number"],
      ["training.eval_every_steps", "Steps between evaluations", "number"],
      ["training.tensorboard", "TensorBoard files", "truth"],
      ["training.mlflow", "Log to MLflow", "truth"],
      ["training.wandb", "Log to Weights & Biases", "truth"],
      ["checkpoint.every_s", "Seconds between checkpoints", "number", "Or none"],
      ["checkpoint.every_steps", "Steps between checkpoints", "number"],
      ["checkpoint.keep", "Checkpoints kept", "number"],
      ["checkpoint.keep_best", "Keep the best checkpoint", "truth"],
    ],
  },
  {
    title: "Cluster",
    main: [
      ["cluster.workers", "Workers", "number"],
      ["cluster.use_gpu", "Use GPUs", "truth", "One for each worker, or a share of one"],
    ],
    more: [
      ["cluster.min_workers", "Fewest workers", "number", "Go on with so few while nodes are away"],
      ["cluster.shard", "Shard the model", "truth", "Over the workers of each node"],
      ["cluster.gpus_per_worker", "GPUs per worker", "number", "0.5 puts two workers on a card. Empty: 1"],
      ["cluster.cpus_per_worker", "CPUs per worker", "number"],
      ["cluster.network_interface", "Network interface", "text"],
      ["cluster.max_failures", "Restarts after faults", "number"],
      ["cluster.timeout_s", "Exchange timeout, s", "number"],
      ["cluster.setup_timeout_s", "Set-up timeout, s", "number"],
      ["cluster.scale_up_wait_s", "Wait for an autoscaler, s", "number"],
      ["cluster.stop_timeout_s", "Stop timeout, s", "number"],
      ["cluster.storage_timeout_s", "Storage timeout, s", "number"],
      ["sites.listen", "Let other machines join at", "text", "Such as 0.0.0.0:7070; empty for none"],
      ["sites.advertise", "Address for the join code", "text", "If they know this one by another"],
      ["sites.min", "Sites to start with", "number", "The job's own workers are one"],
      ["sites.grace_s", "Wait for a silent site, s", "number"],
    ],
  },
];

export const COMPARISON_FIELDS = [
  ["methods", "Methods", "words", "Such as gsbp, powersgd, topk. Dense always runs."],
  ["ratios", "Ratios", "numbers", "Such as 30, 100, auto"],
  ["seeds", "Seeds", "numbers", "Three or more give a useful interval"],
  ["also", "More entries", "json", 'Such as [{"every": 4, "delay": 1}, {"options": {"temperature": 0}}]'],
  ["target", "Target score", "number", "0 to 1, or a loss; empty for just short of dense's"],
];

const LABELS = new Map(SECTIONS.flatMap(({ main, more }) => [...main, ...more]).map(([a, b]) => [a, b]));
const ownName = (path) => path.split(".").at(-1);

// The service names a field as a spec has it. This adds what the form calls it.
export function withLabels(text, spell = (label, name) => `“${label}” (${name})`) {
  return text.replace(/(?<![\w./-])[a-z]+[._][a-z][a-z0-9_]*(?![\w/-]|\.\w)/g, (name) => {
    const paths = [...LABELS.keys()].filter((path) => path === name || ownName(path) === name);
    return paths.length === 1 ? spell(LABELS.get(paths[0]), name) : name;
  });
}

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
  "A small language model": { name: "gpt-mini", model: { name: "gpt-mini" }, data: { name: "text" } },
  "Fine-tune on my text": {
    name: "distilgpt2",
    model: { name: "hf:distilbert/distilgpt2" },
    data: { name: "text" },
  },
  "Fine-tune on my chats": {
    name: "smollm2-chat",
    model: { name: "hf:HuggingFaceTB/SmolLM2-135M-Instruct", lora_rank: 8 },
    data: { name: "text" },
    training: { precision: "auto" },
  },
  "Detect objects (VOC)": {
    name: "detector",
    model: { name: "ssdlite320_mobilenet_v3_large" },
    data: { name: "voc" },
    optimizer: { lr: 0.03, schedule: "cosine" },
    training: { epochs: 16, batch_size: 4 },
  },
};
