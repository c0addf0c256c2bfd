from onnx_inlay.cli import main

main()
