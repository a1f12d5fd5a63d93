# Only the library is instrumented for coverage, so that the fuzzer explores it and not the checks.
target_compile_options(dscheckpoint PRIVATE -fsanitize=fuzzer-no-link)

file(GLOB fuzz_sources CONFIGURE_DEPENDS *.cpp)
add_executable(fuzzer ${fuzz_sources})
dscheckpoint_settings(fuzzer)
target_include_directories(fuzzer PRIVATE ${PROJECT_SOURCE_DIR}/tests)
target_link_libraries(fuzzer PRIVATE dscheckpoint)
target_link_options(fuzzer PRIVATE -fsanitize=fuzzer)
