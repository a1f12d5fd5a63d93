# Each required library comes from the system, or else from its pinned release.
find_package(Threads REQUIRED)

# pip's build backend names the folder of Python's headers whether they are installed or not.
if(SKBUILD AND Python_INCLUDE_DIR AND NOT EXISTS "${Python_INCLUDE_DIR}/Python.h")
  dscheckpoint_lacks("Python's headers" DEBIAN python3-dev FEDORA python3-devel)
endif()

dscheckpoint_headers(fmt fmt/core.h fmtlib/fmt 9.1.0 include
                     DEBIAN libfmt-dev FEDORA fmt-devel HOMEBREW fmt)
dscheckpoint_headers(json nlohmann/json.hpp nlohmann/json v3.11.2 include
                     DEBIAN nlohmann-json3-dev FEDORA json-devel HOMEBREW nlohmann-json)
dscheckpoint_headers(xxhash xxhash.h Cyan4973/xxHash v0.8.1 .
                     DEBIAN libxxhash-dev FEDORA xxhash-devel HOMEBREW xxhash)
dscheckpoint_headers(cli11 CLI/CLI.hpp CLIUtils/CLI11 v2.1.2 include
                     DEBIAN libcli11-dev FEDORA cli11-devel HOMEBREW cli11)

# A library that is fetched is compiled into ours, so that an installed copy needs nothing more.
dscheckpoint_headers(zstd zstd.h facebook/zstd v1.5.4 lib
                     DEBIAN libzstd-dev FEDORA libzstd-devel HOMEBREW zstd)
if(zstd_INCLUDE_DIR)
  find_library(zstd_LIBRARY NAMES zstd zstd_static REQUIRED)
  list(APPEND DSCHECKPOINT_LIBRARIES ${zstd_LIBRARY})
elseif(zstd_SOURCE_DIR)
  file(GLOB zstd_sources ${zstd_SOURCE_DIR}/lib/common/*.c
       ${zstd_SOURCE_DIR}/lib/compress/*.c ${zstd_SOURCE_DIR}/lib/decompress/*.c)
  list(APPEND DSCHECKPOINT_FETCHED_SOURCES ${zstd_sources})
endif()

if(CMAKE_SYSTEM_NAME STREQUAL "Linux")
  find_path(uring_INCLUDE_DIR liburing.h)
  if(uring_INCLUDE_DIR)
    find_library(uring_LIBRARY uring REQUIRED)
    list(APPEND DSCHECKPOINT_HEADER_DIRS ${uring_INCLUDE_DIR})
    list(APPEND DSCHECKPOINT_LIBRARIES ${uring_LIBRARY})
  else()
    dscheckpoint_fetch(uring axboe/liburing liburing-2.3 DEBIAN liburing-dev FEDORA liburing-devel)
  endif()
  if(NOT uring_INCLUDE_DIR AND uring_SOURCE_DIR)
    execute_process(COMMAND ./configure --cc=${CMAKE_C_COMPILER} --cxx=${CMAKE_CXX_COMPILER}
                    WORKING_DIRECTORY ${uring_SOURCE_DIR} OUTPUT_QUIET COMMAND_ERROR_IS_FATAL ANY)
    list(APPEND DSCHECKPOINT_HEADER_DIRS ${uring_SOURCE_DIR}/src/include)
    foreach(part setup queue register syscall)
      list(APPEND DSCHECKPOINT_FETCHED_SOURCES ${uring_SOURCE_DIR}/src/${part}.c)
    endforeach()
  endif()
endif()
