// Written by tool/fit_coefficients.py; change that script, not this file.
// Coefficients run from the lowest power up. The number after each range is the relative error
// that the fit leaves in the whole function, in units of 2^-53 (double) or 2^-24 (float).
#pragma once

#include "maths/basics.h"

namespace ok::detail {
#if OK_DOUBLE

constexpr double LN2_HIGH = 0.6931471805598903, LN2_LOW = 5.497923018708371e-14;
constexpr double LOG_ROOT_PI_HIGH = 0.5723649429246507, LOG_ROOT_PI_LOW = 4.941005757140082e-14;
constexpr double LOG_ROOT_TWO_PI_HIGH = 0.9189385332047095, LOG_ROOT_TWO_PI_LOW = -3.678716505667335e-14;
constexpr double HALF_PI_HIGH = 1.5707963267948966;
constexpr double HALF_PI_MIDDLE = 6.123233995736766e-17;
constexpr double HALF_PI_LOW = -1.4973849048591698e-33;

// (expm1(x) - x) / x^2 on [-0.3467, 0.3467]: 0.003
OK_FN F exp_rest(F x) {
  return horner(x, 0.5, 0.16666666666666677, 0.04166666666666662, 0.008333333333321457, 0.0013888888888915424,
                0.0001984126988650608, 2.4801587254842115e-05, 2.7557243866702914e-06, 2.755733803622237e-07,
                2.5109146538387737e-08, 2.089404029454825e-09);
}

// 2 (atanh(s) - s) / s^3 at x = s^2 on [0, 0.0295]: 0.011
OK_FN F log_rest(F x) {
  return horner(x, 0.6666666666666735, 0.3999999999940867, 0.28571428743944205, 0.22222198393989917,
                0.1818357454644332, 0.1531376773703447, 0.14798978641473962);
}

// 2 (atanh(s) - s) / s^3 at x = s^2 on [0, 0.1112]: 0.012
OK_FN F log_rest_wide(F x) {
  return horner(x, 0.666666666666663, 0.40000000000159597, 0.28571428547572875, 0.2222222398667384,
                0.18181743337544354, 0.15386572339321422, 0.13300810977357377, 0.12107373835955595,
                0.08334456385109106, 0.17029091955447084);
}

// (sin(r) - r) / r^3 at x = r^2 on [0, 0.63]: 0.037
OK_FN F sin_rest(F x) {
  return horner(x, -0.16666666666666627, 0.008333333333321117, -0.0001984126982874944, 2.755731331719527e-06,
                -2.5050698292277288e-08, 1.5893264947333894e-10);
}

// (cos(r) - 1) / r^2 at x = r^2 on [0, 0.63]: 0.001
OK_FN F cos_rest(F x) {
  return horner(x, -0.5, 0.041666666666666574, -0.0013888888888870044, 2.4801587287068046e-05,
                -2.755731368371472e-07, 2.0875635431021385e-09, -1.1355226089131532e-11);
}

// erf(r) / r - 1 at x = r^2 on [0, 1]: 0.122
OK_FN F erf_rest(F x) {
  return horner(x, 0.12837916709551256, -0.3761263890318346, 0.11283791670942665, -0.026866170642932386,
                0.005223977604940549, -0.0008548325881838059, 0.00012055292345463103, -1.4924691333558166e-05,
                1.6446898523283262e-06, -1.6204685995105821e-07, 1.3704495328603944e-08,
                -7.768228879516153e-10);
}

// density(x) / tail(x) - x on [0, 37.7]: 0.691
OK_FN F normal_hazard_top(F x) {
  return horner(x, 0.7978845608028653, 1.159697726612389, 0.8240884225041554, 0.3743424844667711,
                0.11899978815478261, 0.027369448913720187, 0.004554855065682154, 0.0005308437002214042,
                3.964411670331885e-05, 1.470186448822524e-06);
}
OK_FN F normal_hazard_bottom(F x) {
  return horner(x, 1.0, 1.908895132288573, 1.765589199660606, 1.03645140408512, 0.42595585106130557,
                0.12787177045738685, 0.028422308886404353, 0.004634143507466062, 0.0005337840685045651,
                3.9644116764090416e-05, 1.4701864484660486e-06);
}

// exp(-x^2) / (sqrt(pi) erfc(x)) - x on [0, 26.7]: 0.122
OK_FN F erfc_hazard_top(F x) {
  return horner(x, 0.5641895835477563, 1.0042841621076206, 0.9114405852441664, 0.5366618808330815,
                0.22281174748432256, 0.06717693047283625, 0.0146745549270061, 0.0022435036799798697,
                0.0002191842699779644, 1.0565670456548494e-05);
}
OK_FN F erfc_hazard_bottom(F x) {
  return horner(x, 1.0, 2.4241220143410716, 2.9035624503561954, 2.226762067994615, 1.2010597717359697,
                0.4743149393890535, 0.13880917682163227, 0.029787478199896543, 0.004508138705411062,
                0.0004383685398935802, 2.113134091347118e-05);
}

#else

constexpr double LN2_HIGH = 0.693145751953125, LN2_LOW = 1.42860677e-06;
constexpr double LOG_ROOT_PI_HIGH = 0.5723724365234375, LOG_ROOT_PI_LOW = -7.49359879e-06;
constexpr double LOG_ROOT_TWO_PI_HIGH = 0.9189453125, LOG_ROOT_TWO_PI_LOW = -6.77929529e-06;
constexpr double HALF_PI_HIGH = 1.57079637;
constexpr double HALF_PI_MIDDLE = -4.37113883e-08;
constexpr double HALF_PI_LOW = -1.71512451e-15;

// (expm1(x) - x) / x^2 on [-0.3467, 0.3467]: 0.234
OK_FN F exp_rest(F x) {
  return horner(x, 0.49999997, 0.166665435, 0.0416675061, 0.00836653914, 0.00138642045);
}

// 2 (atanh(s) - s) / s^3 at x = s^2 on [0, 0.0295]: 0.014
OK_FN F log_rest(F x) {
  return horner(x, 0.666667759, 0.399775565, 0.29872027);
}

// 2 (atanh(s) - s) / s^3 at x = s^2 on [0, 0.1112]: 0.077
OK_FN F log_rest_wide(F x) {
  return horner(x, 0.666664124, 0.400217503, 0.27998206, 0.280294985);
}

// (sin(r) - r) / r^3 at x = r^2 on [0, 0.63]: 0.069
OK_FN F sin_rest(F x) {
  return horner(x, -0.166666538, 0.00833210908, -0.000195083703);
}

// (cos(r) - 1) / r^2 at x = r^2 on [0, 0.63]: 0.003
OK_FN F cos_rest(F x) {
  return horner(x, -0.5, 0.0416666418, -0.00138871488, 2.44156236e-05);
}

// erf(r) / r - 1 at x = r^2 on [0, 1]: 0.025
OK_FN F erf_rest(F x) {
  return horner(x, 0.128379166, -0.37612626, 0.112835824, -0.0268536434, 0.00518796314, -0.000800680369,
                7.84234653e-05);
}

// density(x) / tail(x) - x on [0, 13.2]: 0.767
OK_FN F normal_hazard_top(F x) {
  return horner(x, 0.797884583, 0.392982811, 0.100646913, 0.0111642117);
}
OK_FN F normal_hazard_bottom(F x) {
  return horner(x, 1, 0.947959483, 0.421266705, 0.100251682, 0.0111752804);
}

// exp(-x^2) / (sqrt(pi) erfc(x)) - x on [0, 9.4]: 0.901
OK_FN F erfc_hazard_top(F x) {
  return horner(x, 0.564189553, 0.397612691, 0.144970655, 0.0230281204);
}
OK_FN F erfc_hazard_bottom(F x) {
  return horner(x, 1, 1.34882057, 0.852508366, 0.288908511, 0.0460962914);
}

#endif
}  // namespace ok::detail
