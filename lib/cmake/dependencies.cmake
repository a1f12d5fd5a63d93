# Each dependency comes from the system, or else from its pinned release.
include(FetchContent)
find_package(Threads REQUIRED)
if(SKBUILD) # a wheel carries its libraries inside itself, so static ones come first
  list(PREPEND CMAKE_FIND_LIBRARY_SUFFIXES ${CMAKE_STATIC_LIBRARY_SUFFIX})
  # With MSVC that includes the C++ runtime: Python may have loaded an older one already.
  set(CMAKE_MSVC_RUNTIME_LIBRARY MultiThreaded)
endif()

# Downloads a release and sets `name`_SOURCE_DIR, without adding the release's own build.
macro(dscheckpoint_fetch name repository tag)
  message(STATUS "${name} is not installed: fetching ${tag}")
  FetchContent_Declare(${name} GIT_REPOSITORY https://github.com/${repository}.git GIT_TAG ${tag}
                       GIT_SHALLOW ON SOURCE_SUBDIR no-build)
  FetchContent_MakeAvailable(${name})
endmacro()

# Adds the folder that holds `header` to DSCHECKPOINT_HEADER_DIRS.
macro(dscheckpoint_headers name header repository tag folder)
  find_path(${name}_INCLUDE_DIR ${header})
  if(${name}_INCLUDE_DIR)
    list(APPEND DSCHECKPOINT_HEADER_DIRS ${${name}_INCLUDE_DIR})
  else()
    dscheckpoint_fetch(${name} ${repository} ${tag})
    list(APPEND DSCHECKPOINT_HEADER_DIRS ${${name}_SOURCE_DIR}/${folder})
  endif()
endmacro()

dscheckpoint_headers(fmt fmt/core.h fmtlib/fmt 9.1.0 include)
dscheckpoint_headers(json nlohmann/json.hpp nlohmann/json v3.11.2 include)
dscheckpoint_headers(xxhash xxhash.h Cyan4973/xxHash v0.8.1 .)
dscheckpoint_headers(cli11 CLI/CLI.hpp CLIUtils/CLI11 v2.1.2 include)

# A library that is fetched is compiled into ours, so that an installed copy needs nothing more.
dscheckpoint_headers(zstd zstd.h facebook/zstd v1.5.4 lib)
if(zstd_INCLUDE_DIR)
  find_library(zstd_LIBRARY NAMES zstd zstd_static REQUIRED)
  list(APPEND DSCHECKPOINT_LIBRARIES ${zstd_LIBRARY})
else()
  file(GLOB DSCHECKPOINT_FETCHED_SOURCES ${zstd_SOURCE_DIR}/lib/common/*.c
       ${zstd_SOURCE_DIR}/lib/compress/*.c ${zstd_SOURCE_DIR}/lib/decompress/*.c)
endif()

if(CMAKE_SYSTEM_NAME STREQUAL "Linux")
  find_path(uring_INCLUDE_DIR liburing.h)
  if(uring_INCLUDE_DIR)
    find_library(uring_LIBRARY uring REQUIRED)
    list(APPEND DSCHECKPOINT_HEADER_DIRS ${uring_INCLUDE_DIR})
    list(APPEND DSCHECKPOINT_LIBRARIES ${uring_LIBRARY})
  else()
    dscheckpoint_fetch(uring axboe/liburing liburing-2.3)
    execute_process(COMMAND ./configure --cc=${CMAKE_C_COMPILER} --cxx=${CMAKE_CXX_COMPILER}
                    WORKING_DIRECTORY ${uring_SOURCE_DIR} OUTPUT_QUIET COMMAND_ERROR_IS_FATAL ANY)
    list(APPEND DSCHECKPOINT_HEADER_DIRS ${uring_SOURCE_DIR}/src/include)
    foreach(part setup queue register syscall)
      list(APPEND DSCHECKPOINT_FETCHED_SOURCES ${uring_SOURCE_DIR}/src/${part}.c)
    endforeach()
  endif()
endif()
