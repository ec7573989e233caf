# SWIFT on LLCM, for a GPU. Neither its accuracy nor its time has been measured.
_BASE_: [../../configs/datasets/llcm.yaml, ../../configs/stages/swift_gpu.yaml]
