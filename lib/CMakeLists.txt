file(GLOB_RECURSE sources CONFIGURE_DEPENDS
     base/*.cpp ../format/*.cpp aio/*.cpp device/*.cpp store/*.cpp checkpoint/*.cpp interop/*.cpp
     audit/*.cpp diagnostics/*.cpp)
dscheckpoint_keep_native(sources)
if(NOT DSCHECKPOINT_HAS_S3)
  list(FILTER sources EXCLUDE REGEX "/store/s3/")
endif()

add_library(dscheckpoint STATIC ${sources} ${DSCHECKPOINT_FETCHED_SOURCES})
add_library(dscheckpoint::dscheckpoint ALIAS dscheckpoint)
dscheckpoint_settings(dscheckpoint)

# A unity build has one translation unit for each layer. Names in anonymous namespaces must
# therefore differ within a layer, and Windows's files, with the macros of windows.h, stay apart.
set_target_properties(dscheckpoint PROPERTIES UNITY_BUILD_MODE GROUP)
foreach(source ${sources})
  cmake_path(NORMAL_PATH source)
  cmake_path(RELATIVE_PATH source BASE_DIRECTORY ${PROJECT_SOURCE_DIR} OUTPUT_VARIABLE layer)
  string(REGEX REPLACE "^lib/(aio/os/)?" "" layer ${layer})
  string(REGEX REPLACE "^store/(s3|bucket)/" "\\1/" layer ${layer})
  string(REGEX MATCH "^[a-z0-9]+" layer ${layer})
  string(REGEX REPLACE "^(posix|linux|macos)$" "aio" layer ${layer})
  set_source_files_properties(${source} PROPERTIES UNITY_GROUP ${layer})
endforeach()
if(CMAKE_UNITY_BUILD AND CMAKE_CXX_COMPILER_ID STREQUAL "GNU") # it takes each source for a header
  target_compile_options(dscheckpoint PRIVATE $<$<COMPILE_LANGUAGE:CXX>:-Wno-subobject-linkage>)
endif()
target_compile_features(dscheckpoint PUBLIC cxx_std_20)
target_compile_definitions(dscheckpoint PRIVATE
  DSCHECKPOINT_VERSION="${PROJECT_VERSION}" _FILE_OFFSET_BITS=64)
target_include_directories(dscheckpoint PUBLIC
  $<BUILD_INTERFACE:${CMAKE_CURRENT_SOURCE_DIR}/include>
  $<INSTALL_INTERFACE:${CMAKE_INSTALL_INCLUDEDIR}>)
target_link_libraries(dscheckpoint PRIVATE ${DSCHECKPOINT_LIBRARIES} Threads::Threads ${CMAKE_DL_LIBS})

if(DSCHECKPOINT_HAS_S3)
  target_compile_definitions(dscheckpoint PRIVATE DSCHECKPOINT_CURL_NAME="${DSCHECKPOINT_CURL_NAME}")
endif()

if(DSCHECKPOINT_FETCHED_SOURCES)
  set_source_files_properties(${DSCHECKPOINT_FETCHED_SOURCES} PROPERTIES
    COMPILE_DEFINITIONS "ZSTD_DISABLE_ASM;LIBURING_INTERNAL;_GNU_SOURCE" COMPILE_OPTIONS -w
    SKIP_UNITY_BUILD_INCLUSION ON)
endif()

# GCC vectorises the loops of casts and averages only at -O3.
set_source_files_properties(${PROJECT_SOURCE_DIR}/format/floats.cpp PROPERTIES
  SKIP_UNITY_BUILD_INCLUSION ON COMPILE_OPTIONS $<$<AND:$<CXX_COMPILER_ID:GNU>,$<CONFIG:Release>>:-O3>)

# Only *_avx2.cpp and *_avx512.cpp files may use those instructions. They are called after a check
# of the processor, and compile to stubs where they do not get their options.
function(dscheckpoint_vector_sources suffix)
  list(FILTER sources INCLUDE REGEX "_${suffix}\\.cpp$")
  set_source_files_properties(${sources} PROPERTIES SKIP_UNITY_BUILD_INCLUSION ON
                              COMPILE_OPTIONS "${ARGN}")
  if(MINGW AND CMAKE_CXX_COMPILER_ID STREQUAL "GNU")
    # GCC spills 32- and 64-byte registers to a Windows stack that it aligns to only 16.
    set_property(SOURCE ${sources} APPEND PROPERTY COMPILE_OPTIONS -Wa,-muse-unaligned-vector-move)
  endif()
endfunction()
if(CMAKE_SYSTEM_PROCESSOR MATCHES "x86_64|AMD64")
  dscheckpoint_vector_sources(avx2 $<IF:$<CXX_COMPILER_ID:MSVC>,/arch:AVX2,-mavx2>)
  # MSVC has no options for these extensions, and macOS enables AVX-512 only on its first use.
  if(NOT MSVC AND NOT APPLE)
    dscheckpoint_vector_sources(avx512 -mavx512f -mavx512bw -mavx512vbmi -mavx512vbmi2 -mgfni)
    target_compile_definitions(dscheckpoint PRIVATE DSCHECKPOINT_HAS_AVX512)
  endif()
endif()

if(NOT SKBUILD)
  include(CMakePackageConfigHelpers)
  set(package_dir ${CMAKE_INSTALL_LIBDIR}/cmake/dscheckpoint)
  write_basic_package_version_file(dscheckpointConfigVersion.cmake COMPATIBILITY AnyNewerVersion)
  install(TARGETS dscheckpoint EXPORT dscheckpointTargets)
  install(DIRECTORY include/ DESTINATION ${CMAKE_INSTALL_INCLUDEDIR})
  install(EXPORT dscheckpointTargets NAMESPACE dscheckpoint:: DESTINATION ${package_dir})
  install(FILES cmake/dscheckpointConfig.cmake
          ${CMAKE_CURRENT_BINARY_DIR}/dscheckpointConfigVersion.cmake DESTINATION ${package_dir})
endif()
