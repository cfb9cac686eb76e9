find_package(Protobuf REQUIRED)
find_package(ZLIB REQUIRED)
find_file(ONNX_SCHEMA onnx/onnx.proto REQUIRED DOC "ONNX's protobuf schema")

# The schema gets a package of its own, so that it can share a process with another copy of ONNX,
# and the fields that IR versions 9 and 10 added to functions and nodes, if it predates them.
file(READ ${ONNX_SCHEMA} schema)
string(REPLACE "package onnx;" "package fuseline.proto;" schema "${schema}")
if(NOT schema MATCHES "attribute_proto = 11")
  string(REPLACE "message FunctionProto {"
         "message FunctionProto { repeated AttributeProto attribute_proto = 11;" schema "${schema}")
endif()
if(NOT schema MATCHES "overload = 13")
  string(REPLACE "message FunctionProto {" "message FunctionProto { optional string overload = 13;"
         schema "${schema}")
  string(REPLACE "message NodeProto {" "message NodeProto { optional string overload = 8;"
         schema "${schema}")
endif()
if(NOT schema MATCHES "metadata_props = 9")
  string(REPLACE "message NodeProto {"
         "message NodeProto { repeated StringStringEntryProto metadata_props = 9;" schema "${schema}")
endif()
set(generated ${CMAKE_CURRENT_BINARY_DIR}/generated)
file(GENERATE OUTPUT ${generated}/onnx_schema.proto CONTENT "${schema}")
add_custom_command(
  OUTPUT ${generated}/onnx_schema.pb.cc ${generated}/onnx_schema.pb.h
  COMMAND protobuf::protoc --cpp_out=lite:. onnx_schema.proto
  DEPENDS ${generated}/onnx_schema.proto
  WORKING_DIRECTORY ${generated})
add_library(fuseline_onnx_schema STATIC ${generated}/onnx_schema.pb.cc)
set_target_properties(fuseline_onnx_schema PROPERTIES POSITION_INDEPENDENT_CODE ON)
target_include_directories(fuseline_onnx_schema SYSTEM PUBLIC $<BUILD_INTERFACE:${generated}>)
target_link_libraries(fuseline_onnx_schema PUBLIC protobuf::libprotobuf-lite)

fuseline_layer(serialization RECURSE DEPENDS fuseline_ops)
target_link_libraries(fuseline_serialization PRIVATE fuseline_onnx_schema ZLIB::ZLIB)
