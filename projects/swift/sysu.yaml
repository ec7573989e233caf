# SWIFT on SYSU-MM01, for a GPU. Neither its accuracy nor its time has been measured.
_BASE_: [../../configs/datasets/sysu.yaml, ../../configs/stages/swift_gpu.yaml]
