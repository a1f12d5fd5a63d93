# Describes the Windows Python 3.12 in the folder DSCHECKPOINT_WINDOWS_PYTHON to nanobind, for a
# cross build. FindPython cannot do that, because it would have to run python.exe. The host's
# interpreter only locates nanobind.
find_package(Python 3.10 REQUIRED COMPONENTS Interpreter)
set(Python_VERSION 3.12)
set(Python_INCLUDE_DIRS ${DSCHECKPOINT_WINDOWS_PYTHON}/include)
set(Python_SOABI cp312-win_amd64)
set(Python_SOSABI "")

# The module uses only the stable ABI of python3.dll, so it also serves later releases.
foreach(target Python::Module Python::SABIModule)
  add_library(${target} UNKNOWN IMPORTED)
  set_target_properties(${target} PROPERTIES
    IMPORTED_LOCATION ${DSCHECKPOINT_WINDOWS_PYTHON}/libs/python3.lib
    INTERFACE_COMPILE_DEFINITIONS MS_WIN64) # which pyconfig.h defines only for MSVC
endforeach()
