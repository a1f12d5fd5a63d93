file(GLOB_RECURSE sources CONFIGURE_DEPENDS *.cpp)
dscheckpoint_keep_native(sources)
add_executable(dscheckpoint_cli ${sources})
set_target_properties(dscheckpoint_cli PROPERTIES OUTPUT_NAME dscheckpoint)
dscheckpoint_settings(dscheckpoint_cli)
target_link_libraries(dscheckpoint_cli PRIVATE dscheckpoint)
if(MINGW)
  target_link_options(dscheckpoint_cli PRIVATE -municode)
endif()

# CLI11 runs once and is slow to optimise. -O0 would go too far: the linker would take this file's
# copies of the standard library's templates for the whole program.
set_source_files_properties(parser.cpp PROPERTIES
  COMPILE_OPTIONS $<$<AND:$<CONFIG:Release>,$<NOT:$<CXX_COMPILER_ID:MSVC>>>:-O1>)

# The macros of windows.h must not reach the other files.
set_source_files_properties(os/win32_console.cpp os/win32_main.cpp PROPERTIES
  SKIP_UNITY_BUILD_INCLUSION ON)

if(NOT SKBUILD)
  install(TARGETS dscheckpoint_cli)
endif()

# The program writes its own manual page and completions, so they cannot fall behind its help.
if(NOT CMAKE_CROSSCOMPILING AND NOT WIN32)
  set(share ${CMAKE_INSTALL_DATADIR})
  if(SKBUILD)
    set(share ${SKBUILD_DATA_DIR}/share)
  endif()
  set(page ${CMAKE_CURRENT_BINARY_DIR}/dscheckpoint.1)
  set(completions ${CMAKE_CURRENT_BINARY_DIR}/dscheckpoint.bash)
  install(CODE "
    execute_process(COMMAND \"$<TARGET_FILE:dscheckpoint_cli>\" man
                    OUTPUT_FILE \"${page}\" COMMAND_ERROR_IS_FATAL ANY)
    execute_process(COMMAND \"$<TARGET_FILE:dscheckpoint_cli>\" completion bash
                    OUTPUT_FILE \"${completions}\" COMMAND_ERROR_IS_FATAL ANY)")
  install(FILES ${page} DESTINATION ${share}/man/man1)
  install(FILES ${completions} DESTINATION ${share}/bash-completion/completions RENAME dscheckpoint)
endif()
