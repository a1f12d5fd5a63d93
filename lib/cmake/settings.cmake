# dscheckpoint_settings(TARGET) gives one of our targets the warnings, the sanitizers and the
# private headers.
if(NOT MSVC)
  # -O3 makes no benchmark faster, and costs a third more build time.
  string(REPLACE "-O3" "-O2" CMAKE_CXX_FLAGS_RELEASE "${CMAKE_CXX_FLAGS_RELEASE}")
endif()

function(dscheckpoint_settings target)
  target_include_directories(${target} PRIVATE ${PROJECT_SOURCE_DIR} ${PROJECT_SOURCE_DIR}/lib)
  target_include_directories(${target} SYSTEM PRIVATE ${DSCHECKPOINT_HEADER_DIRS})
  target_compile_definitions(${target} PRIVATE FMT_HEADER_ONLY)
  if(WIN32)
    target_compile_definitions(${target} PRIVATE
      _WIN32_WINNT=0x0A00 NOMINMAX WIN32_LEAN_AND_MEAN _CRT_SECURE_NO_WARNINGS)
  endif()
  if(MSVC)
    target_compile_options(${target} PRIVATE
      /W3 /utf-8 /bigobj $<$<COMPILE_LANGUAGE:CXX>:/permissive- /Zc:__cplusplus>)
    return()
  endif()
  if(MINGW)
    target_compile_options(${target} PRIVATE -Wa,-mbig-obj)
    target_link_options(${target} PRIVATE -static) # the program then needs no DLL of MinGW's
  endif()
  target_compile_options(${target} PRIVATE
    -Wall -Wextra -Wconversion -Wno-sign-conversion -Wno-missing-field-initializers
    $<$<CXX_COMPILER_ID:GNU>:-Wno-restrict> # GCC 12 misjudges std::string's operator+
    $<$<BOOL:${DSCHECKPOINT_WERROR}>:-Werror>)
  if(DSCHECKPOINT_SANITIZE)
    target_compile_options(${target} PRIVATE
      -fsanitize=${DSCHECKPOINT_SANITIZE} -fno-sanitize-recover=all -fno-omit-frame-pointer)
    target_link_options(${target} PRIVATE -fsanitize=${DSCHECKPOINT_SANITIZE})
  endif()
endfunction()

# Takes the files of other operating systems out of the list of sources named `variable`.
macro(dscheckpoint_keep_native variable)
  if(WIN32)
    set(foreign "posix_|linux_|macos_|os/linux/|os/macos/")
  elseif(APPLE)
    set(foreign "win32_|linux_|os/linux/")
  else()
    set(foreign "win32_|macos_|os/macos/")
  endif()
  list(FILTER ${variable} EXCLUDE REGEX "/(${foreign})[a-z0-9_]*[.]cpp$")
endmacro()
