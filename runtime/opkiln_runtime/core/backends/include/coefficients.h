// Written by tool/fit_coefficients.py; change that script, not this file.
// Coefficients run from the lowest power up. The number after each range is the relative error
// that the fit leaves in the whole function, in units of 2^-53 (double) or 2^-24 (float).
#pragma once

#include "maths/basics.h"

namespace ok::detail {
#if OK_DOUBLE

constexpr double LN2_HIGH = 0.6931471805598903, LN2_LOW = 5.497923018708371e-14;
constexpr double LOG10_2_HIGH = 0.3010299956640665, LOG10_2_LOW = -8.532344317057107e-14;
constexpr double LOG_ROOT_PI_HIGH = 0.5723649429246507, LOG_ROOT_PI_LOW = 4.941005757140082e-14;
constexpr double LOG_ROOT_TWO_PI_HIGH = 0.9189385332047095, LOG_ROOT_TWO_PI_LOW = -3.678716505667335e-14;
constexpr double DIGAMMA_ROOT_HIGH = 0.46163214496836236, DIGAMMA_ROOT_LOW = -1.5522348162858677e-17;
constexpr double LGAMMA_LEFT_ROOT_HIGH = 0.0648173532725874, LGAMMA_LEFT_ROOT_LOW = -6.591111361318042e-18;
constexpr double LGAMMA_RIGHT_ROOT_HIGH = 0.35547526177919936, LGAMMA_RIGHT_ROOT_LOW = 1.843554041574456e-17;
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

// (atan(r) - r) / r^3 at x = r^2 on [0, 1]: 0.055
OK_FN F atan_rest_top(F x) {
  return horner(x, -0.3333333333333315, -0.7466494592201424, -0.5854334037715289, -0.19087216060209952,
                -0.023701805128843113, -0.0007487765255512948);
}
OK_FN F atan_rest_bottom(F x) {
  return horner(x, 1.0, 2.8399483776598964, 3.03169780935668, 1.5078477671767512, 0.35043720397285155,
                0.0330919523956987, 0.0008298384912804575);
}

// (sin(pi r) / pi - r) / r^3 at x = r^2 on [0, 0.25]: 0.003
OK_FN F sin_pi_rest(F x) {
  return horner(x, -1.6449340668482264, 0.811742425283346, -0.19075182412166503, 0.026147847807757765,
                -0.002346080911619823, 0.00014842790847675364, -6.97224718825995e-06, 2.451631417633714e-07);
}

// lgamma(1 + x) / (x (x - 1)) on [0, 3]: 0.087
OK_FN F lgamma_near_top(F x) {
  return horner(x, 0.5772156649015329, 1.7649964900171695, 2.1032873886021943, 1.2384604992521857,
                0.3777259545665533, 0.057308813342703456, 0.0037867903835546142, 7.84621473888637e-05,
                1.0602284748534348e-07);
}
OK_FN F lgamma_near_bottom(F x) {
  return horner(x, 1.0, 3.4826633800430193, 4.854305337113821, 3.4697721580093392, 1.356416023837122,
                0.28704598491641004, 0.03061085426122157, 0.0013982612899692934, 1.844506556833748e-05);
}

// lgamma(x - 2.8125) over its two zeros on [0, 0.4375]: 0.648
OK_FN F lgamma_dip_top(F x) {
  return horner(x, 7.429086648746839, 68.150803663193, 129.2377879471708, -261.9979382751953,
                -563.3031246387932, 576.7034309448069, 505.96865571096237, -500.2203616361908,
                6.012694083670923, 34.21662683065607);
}
OK_FN F lgamma_dip_bottom(F x) {
  return horner(x, 1.0, 11.381172099097913, 33.66652618703097, -26.221547015348527, -181.75172348993064,
                39.903740100497195, 323.85548242220324, -132.66131733022178, -135.18210117736405,
                66.59367050427917);
}

// t (lgamma(1 + t) - (t + 1/2) log(t) + t - log(2 pi) / 2) at x = 1 / t^2 on [0, 0.1112]: 0.006
OK_FN F stirling_rest_top(F x) {
  return horner(x, 0.0833333333333317, 0.6799869677934585, 1.3698842167534075, 0.6840280637227785,
                0.04340192355080255);
}
OK_FN F stirling_rest_bottom(F x) {
  return horner(x, 1.0, 8.1931769468475, 16.702192690745548, 8.694189051250794, 0.6999855397272333);
}

// digamma(1 + x) / (x - DIGAMMA_ROOT) on [0, 3]: 0.139
OK_FN F digamma_near_top(F x) {
  return horner(x, 1.2503801375034054, 2.0055941563614814, 1.1703891699321087, 0.3144057694676966,
                0.03999006313102596, 0.0021851395872672153, 3.7572300667978964e-05, 3.8054169542888174e-08);
}
OK_FN F digamma_near_bottom(F x) {
  return horner(x, 1.0, 2.2875343514927535, 1.8978718941822899, 0.7435722459654809, 0.14683603118753577,
                0.014178676203043894, 0.0005844030827297879, 7.055763814866274e-06);
}

// t^2 (digamma(1 + t) - log(t) - 1 / (2 t)) at x = 1 / t^2 on [0, 0.1112]: 0.002
OK_FN F digamma_rest_top(F x) {
  return horner(x, -0.08333333333333207, -1.0384795412745738, -3.567350852739272, -3.705433042388587,
                -0.8402793911672398);
}
OK_FN F digamma_rest_bottom(F x) {
  return horner(x, 1.0, 12.56175449528727, 44.016766636153996, 48.31869425917095, 13.356371440128866,
                0.34644959170959455);
}

#else

constexpr double LN2_HIGH = 0.693145751953125, LN2_LOW = 1.42860677e-06;
constexpr double LOG10_2_HIGH = 0.301025390625, LOG10_2_LOW = 4.60503907e-06;
constexpr double LOG_ROOT_PI_HIGH = 0.5723724365234375, LOG_ROOT_PI_LOW = -7.49359879e-06;
constexpr double LOG_ROOT_TWO_PI_HIGH = 0.9189453125, LOG_ROOT_TWO_PI_LOW = -6.77929529e-06;
constexpr double DIGAMMA_ROOT_HIGH = 0.461632133, DIGAMMA_ROOT_LOW = 1.24381501e-08;
constexpr double LGAMMA_LEFT_ROOT_HIGH = 0.0648173541, LGAMMA_LEFT_ROOT_LOW = -8.10473799e-10;
constexpr double LGAMMA_RIGHT_ROOT_HIGH = 0.355475247, LGAMMA_RIGHT_ROOT_LOW = 1.48729189e-08;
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

// (atan(r) - r) / r^3 at x = r^2 on [0, 1]: 0.530
OK_FN F atan_rest_top(F x) {
  return horner(x, -0.333331376, -0.186181083, -0.00292005343);
}
OK_FN F atan_rest_bottom(F x) {
  return horner(x, 1, 1.1584295, 0.275997251);
}

// (sin(pi r) / pi - r) / r^3 at x = r^2 on [0, 0.25]: 0.106
OK_FN F sin_pi_rest(F x) {
  return horner(x, -1.64493334, 0.811715961, -0.190444589, 0.0247196201);
}

// lgamma(1 + x) / (x (x - 1)) on [0, 3]: 0.195
OK_FN F lgamma_near_top(F x) {
  return horner(x, 0.577215672, 0.891389191, 0.387219489, 0.0432214551, 0.000315756828);
}
OK_FN F lgamma_near_bottom(F x) {
  return horner(x, 1, 1.96917915, 1.23822582, 0.270251125, 0.0148508325);
}

// lgamma(x - 2.8125) over its two zeros on [0, 0.4375]: 0.994
OK_FN F lgamma_dip_top(F x) {
  return horner(x, 7.42908621, 14.386982, -45.8406563, -5.16304636, 21.9792233);
}
OK_FN F lgamma_dip_bottom(F x) {
  return horner(x, 1, 4.14421463, -5.87522507, -14.9081621, 16.0555954);
}

// t (lgamma(1 + t) - (t + 1/2) log(t) + t - log(2 pi) / 2) at x = 1 / t^2 on [0, 0.1112]: 0.007
OK_FN F stirling_rest_top(F x) {
  return horner(x, 0.0833332464, 0.0189760495);
}
OK_FN F stirling_rest_bottom(F x) {
  return horner(x, 1, 0.260993242);
}

// digamma(1 + x) / (x - DIGAMMA_ROOT) on [0, 3]: 1.318
OK_FN F digamma_near_top(F x) {
  return horner(x, 1.25038004, 1.05005884, 0.166900814, 0.00140780769);
}
OK_FN F digamma_near_bottom(F x) {
  return horner(x, 1, 1.52333379, 0.573007226, 0.0473286323);
}

// t^2 (digamma(1 + t) - log(t) - 1 / (2 t)) at x = 1 / t^2 on [0, 0.1112]: 0.001
OK_FN F digamma_rest_top(F x) {
  return horner(x, -0.0833333135, -0.0767723694);
}
OK_FN F digamma_rest_bottom(F x) {
  return horner(x, 1, 1.02124882, 0.0550548136);
}

#endif
}  // namespace ok::detail
