// The run-time choice between portable code and its twin in a *_avx2.cpp file.
#pragma once

namespace dscheckpoint::format {

bool has_avx2();

} // namespace dscheckpoint::format
