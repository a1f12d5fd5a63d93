# The stand-in for the CUDA driver, under the real one's name. Nothing installs it.
add_library(cuda_stand_in SHARED controls.cpp driver.cpp)
dscheckpoint_settings(cuda_stand_in)
target_include_directories(cuda_stand_in PRIVATE ${PROJECT_SOURCE_DIR}/tests)
target_compile_options(cuda_stand_in PRIVATE -O0 -Wmissing-declarations)
set_target_properties(cuda_stand_in PROPERTIES OUTPUT_NAME cuda SOVERSION 1
                      LIBRARY_OUTPUT_DIRECTORY ${PROJECT_BINARY_DIR}/stand-in)

find_path(cuda_INCLUDE_DIR cuda.h PATHS ENV CUDA_HOME /usr/local/cuda PATH_SUFFIXES include)
if(cuda_INCLUDE_DIR)
  target_include_directories(cuda_stand_in SYSTEM PRIVATE ${cuda_INCLUDE_DIR})
  target_compile_definitions(cuda_stand_in PRIVATE DSCHECKPOINT_HAS_CUDA_H)
endif()
if(DSCHECKPOINT_SANITIZE MATCHES "undefined") # cuda.h has other names for the same types
  target_compile_options(cuda_stand_in PRIVATE -fno-sanitize=function)
endif()
