# Catch2 is v2 on Debian 12 and v3 on newer systems; support/catch.hpp serves both.
find_package(Catch2 QUIET)
if(NOT Catch2_FOUND)
  FetchContent_Declare(Catch2 GIT_REPOSITORY https://github.com/catchorg/Catch2.git
                       GIT_TAG v2.13.10 GIT_SHALLOW ON)
  FetchContent_MakeAvailable(Catch2)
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

# Each suite is a folder, and becomes the program `folder`_tests.
foreach(suite unit faults)
  file(GLOB suite_sources CONFIGURE_DEPENDS ${suite}/*.cpp)
  add_executable(${suite}_tests ${suite_sources} $<TARGET_OBJECTS:test_support>)
  dscheckpoint_test_settings(${suite}_tests)
  add_test(NAME ${suite} COMMAND ${suite}_tests)
endforeach()
