// Where the program starts on Linux. It is not part of the library.
#include "app/console.hpp"

int main(int count, char** values) {
  return dscheckpoint::aio::console::run_program(
      [&] { return std::vector<std::string>(values + (count > 0 ? 1 : 0), values + count); });
}
