// The run-time choice between portable code and its twin in a *_avx2.cpp or *_neon.cpp file.
#pragma once

namespace dscheckpoint::format {

bool has_avx2();
bool has_neon(); // which every 64-bit Arm processor has

} // namespace dscheckpoint::format
