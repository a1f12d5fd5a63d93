# How libraries are found, fetched, or reported as missing. The files that look for libraries call
# dscheckpoint_lacks() and go on, so that one message can name all that the user must install.
include(FetchContent)
if(SKBUILD) # a wheel carries its libraries inside itself, so static ones come first
  list(PREPEND CMAKE_FIND_LIBRARY_SUFFIXES ${CMAKE_STATIC_LIBRARY_SUFFIX})
  # With MSVC that includes the C++ runtime: Python may have loaded an older one already.
  set(CMAKE_MSVC_RUNTIME_LIBRARY MultiThreaded)
endif()

# dscheckpoint_lacks(WHAT DEBIAN package FEDORA package [HOMEBREW package] [OPTION option])
# Records a missing library. OPTION names the CMake option that leaves its feature out. Without
# one, the library is required.
function(dscheckpoint_lacks what)
  cmake_parse_arguments(PARSE_ARGV 1 lacked "" "OPTION" "DEBIAN;FEDORA;HOMEBREW")
  set(lacked_WHAT "${what}")
  foreach(field WHAT DEBIAN FEDORA HOMEBREW OPTION)
    set_property(GLOBAL APPEND PROPERTY dscheckpoint_lacked_${field} ${lacked_${field}})
  endforeach()
  # pip hides the warnings of a build that succeeds, and a test run would leave out the feature's
  # tests, so both stop for an optional library too. Windows has no packages to install.
  if(NOT lacked_OPTION OR ((SKBUILD OR DSCHECKPOINT_TESTS) AND NOT WIN32))
    set_property(GLOBAL PROPERTY dscheckpoint_must_stop ON)
  endif()
endfunction()

# Names all that dscheckpoint_lacks() has recorded, and stops if the build cannot go on.
function(dscheckpoint_report_missing)
  foreach(field WHAT DEBIAN FEDORA HOMEBREW OPTION)
    get_property(${field} GLOBAL PROPERTY dscheckpoint_lacked_${field})
    list(REMOVE_DUPLICATES ${field})
  endforeach()
  if(NOT WHAT)
    return()
  endif()
  list(JOIN WHAT "\n  " names)
  set(report "dscheckpoint did not find:\n  ${names}\nInstall the packages for your system:\n")
  set(DEBIAN_command "Debian, Ubuntu:  sudo apt-get install")
  set(FEDORA_command "Fedora:          sudo dnf install")
  set(HOMEBREW_command "Homebrew:        brew install")
  foreach(system DEBIAN FEDORA HOMEBREW)
    if(${system})
      list(JOIN ${system} " " packages)
      string(APPEND report "  ${${system}_command} ${packages}\n")
    endif()
  endforeach()
  if(OPTION)
    set(flag -D)
    if(SKBUILD)
      set(flag --config-settings=cmake.define.)
    endif()
    list(TRANSFORM OPTION REPLACE ".+" "${flag}\\0=OFF")
    list(JOIN OPTION " " flags)
    string(APPEND report "To build without the optional features instead, add:\n  ${flags}\n")
  endif()
  get_property(must_stop GLOBAL PROPERTY dscheckpoint_must_stop)
  if(must_stop)
    message(FATAL_ERROR "${report}")
  endif()
  message(WARNING "${report}")
endfunction()

# Sets `result` to whether the release `name` is at hand, or can be downloaded from `url`.
function(dscheckpoint_can_fetch result name url)
  string(TOUPPER ${name} upper_name)
  set(${result} ON PARENT_SCOPE)
  if(FETCHCONTENT_SOURCE_DIR_${upper_name} OR EXISTS ${FETCHCONTENT_BASE_DIR}/${name}-src/.git)
    return()
  endif()
  find_package(Git QUIET)
  get_property(must_stop GLOBAL PROPERTY dscheckpoint_must_stop) # then a download is wasted
  if(GIT_FOUND AND NOT must_stop AND NOT FETCHCONTENT_FULLY_DISCONNECTED)
    execute_process(COMMAND ${GIT_EXECUTABLE} ls-remote ${url} HEAD
                    TIMEOUT 20 RESULT_VARIABLE status OUTPUT_QUIET)
    if(status EQUAL 0)
      return()
    endif()
    message(STATUS "${name} is not installed, and Git cannot reach ${url}")
  endif()
  set(${result} OFF PARENT_SCOPE)
endfunction()

# Downloads a release and sets `name`_SOURCE_DIR, without adding the release's own build. If it
# cannot be downloaded, the remaining arguments go to dscheckpoint_lacks().
macro(dscheckpoint_fetch name repository tag)
  dscheckpoint_can_fetch(can_fetch ${name} https://github.com/${repository}.git)
  if(can_fetch)
    message(STATUS "${name} is not installed: fetching ${tag}")
    FetchContent_Declare(${name} GIT_REPOSITORY https://github.com/${repository}.git GIT_TAG ${tag}
                         GIT_SHALLOW ON SOURCE_SUBDIR no-build)
    FetchContent_MakeAvailable(${name})
  else()
    dscheckpoint_lacks(${repository} ${ARGN})
  endif()
endmacro()

# Adds the folder that holds `header` to DSCHECKPOINT_HEADER_DIRS. The remaining arguments name the
# packages, as for dscheckpoint_lacks().
macro(dscheckpoint_headers name header repository tag folder)
  find_path(${name}_INCLUDE_DIR ${header})
  if(${name}_INCLUDE_DIR)
    list(APPEND DSCHECKPOINT_HEADER_DIRS ${${name}_INCLUDE_DIR})
  else()
    dscheckpoint_fetch(${name} ${repository} ${tag} ${ARGN})
    list(APPEND DSCHECKPOINT_HEADER_DIRS ${${name}_SOURCE_DIR}/${folder})
  endif()
endmacro()
