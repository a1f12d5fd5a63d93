if(DSCHECKPOINT_WINDOWS_PYTHON)
  include(../cmake/windows_python.cmake)
else()
  find_package(Python 3.10 REQUIRED COMPONENTS Interpreter Development.Module
               ${SKBUILD_SABI_COMPONENT})
endif()
execute_process(COMMAND ${Python_EXECUTABLE} -m nanobind --cmake_dir OUTPUT_VARIABLE nanobind_ROOT
                OUTPUT_STRIP_TRAILING_WHITESPACE COMMAND_ERROR_IS_FATAL ANY)
find_package(nanobind CONFIG REQUIRED NO_CMAKE_FIND_ROOT_PATH)

file(GLOB sources CONFIGURE_DEPENDS native/*.cpp)
# NOMINSIZE keeps nanobind from optimising the walks over a state for size.
nanobind_add_module(_native NOMINSIZE STABLE_ABI NB_STATIC NB_SUPPRESS_WARNINGS ${sources})
dscheckpoint_settings(_native)
target_link_libraries(_native PRIVATE dscheckpoint)
if(CMAKE_SYSTEM_NAME STREQUAL "Linux")
  # Our zstd must neither replace nor be replaced by another one in the process.
  target_link_options(_native PRIVATE -Wl,--exclude-libs,ALL)
endif()

# Some releases of nanobind, such as 2.5, do not compile as one translation unit.
get_target_property(nanobind_library _native LINK_LIBRARIES)
list(FILTER nanobind_library INCLUDE REGEX "^nanobind")
set_target_properties(${nanobind_library} PROPERTIES UNITY_BUILD OFF)

if(SKBUILD)
  install(TARGETS _native LIBRARY DESTINATION dscheckpoint)
  install(TARGETS dscheckpoint_cli RUNTIME DESTINATION ${SKBUILD_SCRIPTS_DIR})
else()
  # BUILD/python is then a folder for PYTHONPATH: the module, and links to the package's sources.
  set(package ${PROJECT_BINARY_DIR}/python/dscheckpoint)
  # The generator expression keeps Visual Studio from adding a folder for each configuration.
  set_target_properties(_native PROPERTIES LIBRARY_OUTPUT_DIRECTORY $<1:${package}>)
  set(package_source ${CMAKE_CURRENT_SOURCE_DIR}/dscheckpoint)
  file(GLOB_RECURSE modules CONFIGURE_DEPENDS RELATIVE ${package_source} dscheckpoint/*.py)
  foreach(module ${modules})
    cmake_path(GET module PARENT_PATH folder)
    file(MAKE_DIRECTORY ${package}/${folder})
    file(CREATE_LINK ${package_source}/${module} ${package}/${module} SYMBOLIC COPY_ON_ERROR)
  endforeach()
endif()
