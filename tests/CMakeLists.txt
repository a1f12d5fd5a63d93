# Catch2 is v2 on Debian 12 and v3 on newer systems; support/catch.hpp serves both.
find_package(Catch2 QUIET)
if(NOT Catch2_FOUND)
  dscheckpoint_headers(catch2 catch2/catch.hpp catchorg/Catch2 v2.13.10 single_include)
  add_library(Catch2::Catch2 INTERFACE IMPORTED)
endif()

# Test code is compiled without optimisation, which halves the build. The library is not.
function(dscheckpoint_test_settings target)
  dscheckpoint_settings(${target})
  target_include_directories(${target} PRIVATE ${PROJECT_SOURCE_DIR}/tests)
  target_link_libraries(${target} PRIVATE dscheckpoint Catch2::Catch2)
  target_compile_options(${target} PRIVATE $<$<NOT:$<CXX_COMPILER_ID:MSVC>>:-O0>)
endfunction()

file(GLOB support_sources CONFIGURE_DEPENDS support/*.cpp)
add_library(test_support OBJECT ${support_sources})
dscheckpoint_test_settings(test_support)
set_source_files_properties(support/main.cpp PROPERTIES SKIP_UNITY_BUILD_INCLUSION ON)

# Each suite is a folder, and becomes the program `folder`_tests.
add_custom_target(suites)
foreach(suite unit faults)
  file(GLOB_RECURSE suite_sources CONFIGURE_DEPENDS ${suite}/*.cpp)
  dscheckpoint_keep_native(suite_sources)
  add_executable(${suite}_tests ${suite_sources} $<TARGET_OBJECTS:test_support>)
  dscheckpoint_test_settings(${suite}_tests)
  add_dependencies(suites ${suite}_tests)
  if(DSCHECKPOINT_SANITIZE STREQUAL "thread")
    add_test(NAME ${suite} COMMAND ${suite}_tests [concurrent])
    set_tests_properties(${suite} PROPERTIES ENVIRONMENT
                         TSAN_OPTIONS=suppressions=${CMAKE_CURRENT_SOURCE_DIR}/scripts/tsan.supp)
  else()
    add_test(NAME ${suite} COMMAND ${suite}_tests)
  endif()
  set_tests_properties(${suite} PROPERTIES TIMEOUT 1800)
endforeach()

if(CMAKE_SYSTEM_NAME STREQUAL "Linux")
  add_subdirectory(cuda)
  target_link_libraries(unit_tests PRIVATE cuda_stand_in)
  add_executable(simulate_ranks EXCLUDE_FROM_ALL bench/simulate_ranks.cpp support/simulated_ranks.cpp)
  dscheckpoint_settings(simulate_ranks)
  target_include_directories(simulate_ranks PRIVATE ${PROJECT_SOURCE_DIR}/tests)
  target_link_libraries(simulate_ranks PRIVATE dscheckpoint)
endif()

# The checkout's path is compiled into this one small file, so that ccache can share all the others.
file(CONFIGURE OUTPUT fixtures_folder.cpp CONTENT [[
#include <filesystem>
namespace dscheckpoint::testing {
std::filesystem::path fixtures_folder() { return u8"@CMAKE_CURRENT_SOURCE_DIR@/fixtures"; }
}
]] @ONLY)
target_sources(unit_tests PRIVATE ${CMAKE_CURRENT_BINARY_DIR}/fixtures_folder.cpp)
set_source_files_properties(${CMAKE_CURRENT_BINARY_DIR}/fixtures_folder.cpp
                            PROPERTIES SKIP_UNITY_BUILD_INCLUSION ON)

# The part of the unit suite that depends on the processor, for a build that runs under emulation.
if(CMAKE_CROSSCOMPILING)
  set(emulated_sources format/codec engine/engine format/fixture engine/page_size
      checkpoint/round_trip checkpoint/slice format/tiered format/instruction_set)
  list(TRANSFORM emulated_sources REPLACE ".+" "unit/\\0_test.cpp")
  add_executable(emulated_tests EXCLUDE_FROM_ALL ${emulated_sources} unit/common.cpp
                 ${CMAKE_CURRENT_BINARY_DIR}/fixtures_folder.cpp $<TARGET_OBJECTS:test_support>)
  dscheckpoint_test_settings(emulated_tests)
endif()

# Compiled here for the warnings and clang-tidy. The install test builds it as a user would.
add_library(cpp_example OBJECT ../examples/cpp/save_and_load.cpp)
dscheckpoint_settings(cpp_example)
target_link_libraries(cpp_example PRIVATE dscheckpoint)
add_executable(train_example ../examples/cpp/train.cpp)
dscheckpoint_settings(train_example)
target_link_libraries(train_example PRIVATE dscheckpoint)

if(UNIX AND NOT DSCHECKPOINT_SANITIZE)
  add_test(NAME install COMMAND ${CMAKE_CURRENT_SOURCE_DIR}/scripts/check_install.sh
           ${PROJECT_BINARY_DIR} ${CMAKE_CXX_COMPILER})
  add_test(NAME resume COMMAND ${CMAKE_CURRENT_SOURCE_DIR}/scripts/check_resume.sh
           $<TARGET_FILE:train_example>)
  set_tests_properties(resume PROPERTIES TIMEOUT 300)
  add_test(NAME manual COMMAND ${CMAKE_CURRENT_SOURCE_DIR}/scripts/check_manual.sh
           ${CMAKE_CXX_COMPILER})
  add_test(NAME quickstart COMMAND ${PROJECT_SOURCE_DIR}/examples/quickstart.sh)
  set_tests_properties(quickstart PROPERTIES
                       ENVIRONMENT DSCHECKPOINT_CLI=${PROJECT_BINARY_DIR}/dscheckpoint)
endif()

option(DSCHECKPOINT_FUZZ "Build the libFuzzer program, which needs Clang" OFF)
if(DSCHECKPOINT_FUZZ)
  add_subdirectory(fuzz)
endif()
