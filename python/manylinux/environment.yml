# What tools/wheel builds with. Whatever ends up in the wheel as a shared library must need no more
# of libstdc++ than manylinux_2_28 has, which holds protobuf and oneDNN at these versions.
channels: [conda-forge]
dependencies:
  - cli11 2.7.2
  - cmake >=3.25
  - gxx_impl_linux-64 12.4.0
  - libabseil-static 20220623.0
  - libgomp 16.2.0
  - libhwy 1.4.0
  - libprotobuf 3.19.4
  - ninja
  - nlohmann_json 3.12.0
  - patchelf
  - pip
  - python 3.11
  - sysroot_linux-64 2.28
  - xxhash 0.8.3
  - zlib
