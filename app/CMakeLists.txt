file(GLOB sources CONFIGURE_DEPENDS *.cpp commands/*.cpp)
add_executable(dscheckpoint_cli ${sources})
set_target_properties(dscheckpoint_cli PROPERTIES OUTPUT_NAME dscheckpoint)
dscheckpoint_settings(dscheckpoint_cli)
target_link_libraries(dscheckpoint_cli PRIVATE dscheckpoint)

# CLI11 runs once, for microseconds, and optimising it triples the time that it takes to compile.
set_source_files_properties(parser.cpp PROPERTIES
  COMPILE_OPTIONS $<$<NOT:$<CXX_COMPILER_ID:MSVC>>:-O0>)

if(NOT SKBUILD)
  install(TARGETS dscheckpoint_cli)
endif()
