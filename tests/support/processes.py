def has_loaded_torch(process):
    return any("libtorch" in mapped.path for mapped in process.memory_maps())
